/* Requests to a model hub, over libcurl. */
#ifndef GLOAM_HUB_HTTP_H
#define GLOAM_HUB_HTTP_H

#include "base/buffer.h"

typedef struct {
    const char *url;
    const char *token; /* or NULL. It is sent to the URL's host and port, and to no other */
    size_t offset;     /* ask for the bytes from here on */
    /* Takes the body of a success, in order. `offset` starts at 0 if the server ignores ranges. */
    gloam_status (*receive)(void *user, size_t offset, const char *bytes, size_t n, gloam_error *);
    gloam_status (*wait)(void *user, gloam_error *); /* called every second or oftener */
    void *user;
} http_request;

typedef struct {
    bool was_dropped; /* it failed in a way that another try may get past */
    buffer next_page; /* the URL that a Link header names as next. The caller frees it */
} http_outcome;

gloam_status http_get(http_outcome *, const http_request *, gloam_error *);

/* Appends a path, with all but its slashes and unreserved characters percent-encoded. */
void http_append_path(buffer *url, const char *path);

#endif
