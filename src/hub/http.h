/* Requests to a model hub, over libcurl. */
#ifndef GLOAM_HUB_HTTP_H
#define GLOAM_HUB_HTTP_H

#include "base/buffer.h"
#include "base/progress.h"

typedef struct {
    const char *endpoint;
    const char *token; /* Or NULL. It is sent to a request's host and port, and to no other. */
    int max_retries;   /* They apply when the hub answers with 408, 429 or 5xx. */
    progress progress;
    void (*log)(const char *message);
} http_client;

typedef struct {
    const char *url;
    size_t offset, length; /* The range to ask for. A length of zero asks for everything. */
    /* Takes the body of a success, in order. `offset` starts at 0 if the server ignores ranges. */
    gloam_status (*receive)(void *user, size_t offset, const char *bytes, size_t n, gloam_error *);
    gloam_status (*wait)(void *user, gloam_error *); /* Called at least once a second. */
    void *user;
} http_request;

typedef struct {
    bool was_dropped; /* The connection broke after a part of the body had arrived. */
    buffer next_page; /* The URL that a Link header names as next. The caller frees it. */
} http_outcome;

gloam_status http_get(http_outcome *, const http_client *, const http_request *, gloam_error *);

/* Appends a path, with all but its slashes and unreserved characters percent-encoded. */
void http_append_path(buffer *url, const char *path);

#endif
