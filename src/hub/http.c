#include "hub/http.h"

#include <curl/curl.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "text/view.h"

enum {
    MAX_REDIRECTS = 10,
    CONNECT_SECONDS = 30,
    STALL_SECONDS = 120,
    MAX_BACKOFF_DOUBLINGS = 3, /* Pauses of 1, 2, 4 and then 8 seconds, as in huggingface_hub. */
    MAX_PAUSE_SECONDS = 600    /* The hub's rate limits start afresh every five minutes. */
};

typedef struct {
    CURL *handle;
    const http_client *client;
    const http_request *request;
    http_outcome *outcome;
    size_t n_received;
    long code;           /* The HTTP status of the last response. */
    long pause_seconds;  /* How long that response asks us to wait, or -1. */
    gloam_status status; /* The result of the request's callbacks. */
    gloam_error *error;
} transfer;

static long response_code(const transfer *t) {
    long code = 0;
    curl_easy_getinfo(t->handle, CURLINFO_RESPONSE_CODE, &code);
    return code;
}

static size_t take_body(char *bytes, size_t one, size_t n, void *user) {
    transfer *t = user;
    const size_t start = response_code(t) == 206 ? t->request->offset : 0;
    t->status = t->request->receive(t->request->user, start + t->n_received, bytes, n, t->error);
    t->n_received += n;
    return t->status == GLOAM_OK ? one * n : 0;
}

static bool is_header(text_view line, const char *name) {
    return line.length >= strlen(name) && strncasecmp(line.bytes, name, strlen(name)) == 0;
}

/* Link: <URL>; rel="next" */
static void read_link(transfer *t, text_view line) {
    const size_t end = view_find(line, ">; rel=\"next\"");
    const size_t start = end < line.length ? view_after_last((text_view){line.bytes, end}, '<') : 0;
    if (start) {
        buffer_truncate(&t->outcome->next_page, 0);
        buffer_append(&t->outcome->next_page, line.bytes + start, end - start);
    }
}

/* Retry-After holds seconds or a date. The hub's own limiter sends RateLimit: "api";r=0;t=55, with
 * the requests that remain and the seconds until there are more. */
static void read_pause(transfer *t, text_view line) {
    char text[256], *end;
    snprintf(text, sizeof text, "%.*s", (int)line.length, line.bytes);
    const char *value = strchr(text, ':') + 1, *reset = strstr(value, "t=");
    long seconds = -1;
    if (is_header(line, "retry-after:")) {
        seconds = strtol(value, &end, 10);
        const time_t date = end == value ? curl_getdate(value, NULL) : -1;
        if (end == value)
            seconds = date < 0 ? -1 : MAX((long)(date - clock_date_ns() / 1000000000), 0);
    } else if (reset && strstr(value, "r=0")) {
        seconds = strtol(reset + strlen("t="), NULL, 10);
    }
    t->pause_seconds = MAX(t->pause_seconds, seconds);
}

static size_t take_header(char *bytes, size_t one, size_t n, void *user) {
    transfer *t = user;
    const text_view line = {bytes, n};
    if (is_header(line, "HTTP/")) /* Each redirect starts a new response. */
        t->pause_seconds = -1;
    else if (is_header(line, "link:"))
        read_link(t, line);
    else if (is_header(line, "retry-after:") || is_header(line, "ratelimit:"))
        read_pause(t, line);
    return one * n;
}

static int take_progress(void *user, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d) {
    (void)a, (void)b, (void)c, (void)d;
    transfer *t = user;
    if (t->status == GLOAM_OK)
        t->status = t->request->wait(t->request->user, t->error);
    return t->status != GLOAM_OK;
}

static void configure(transfer *t) {
    CURL *handle = t->handle;
    const http_request *request = t->request;
    curl_easy_setopt(handle, CURLOPT_URL, request->url);
    curl_easy_setopt(handle, CURLOPT_USERAGENT, "gloam/" GLOAM_VERSION);
    curl_easy_setopt(handle, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(handle, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, t);
    curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(handle, CURLOPT_HEADERDATA, t);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, take_progress);
    curl_easy_setopt(handle, CURLOPT_XFERINFODATA, t);
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    /* libcurl withholds credentials after a redirect elsewhere, unless told otherwise. */
    if (t->client->token) {
        curl_easy_setopt(handle, CURLOPT_HTTPAUTH, (long)CURLAUTH_BEARER);
        curl_easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, t->client->token);
    }
    char range[48];
    snprintf(range, sizeof range, "%zu-%zu", request->offset,
             request->offset + request->length - 1);
    if (request->length > 0)
        curl_easy_setopt(handle, CURLOPT_RANGE, range);
}

static gloam_status explain(const transfer *t, CURLcode fault) {
    const long code = t->code;
    const char *url = t->request->url;
    if (code == 401 || code == 403)
        return FAIL(t->error, GLOAM_ERROR_IO,
                    "access to %s was refused (HTTP %ld): check the name; if the repository is "
                    "private or gated, %s",
                    url, code,
                    t->client->token
                        ? "your token (HF_TOKEN, or that of `hf auth login`) lacks access to it"
                        : "set HF_TOKEN or run `hf auth login`");
    if (code >= 300 && t->pause_seconds > MAX_PAUSE_SECONDS)
        return FAIL(t->error, GLOAM_ERROR_IO,
                    "%s could not be fetched (HTTP %ld): the hub asks to wait %ld seconds", url,
                    code, t->pause_seconds);
    if (code >= 300)
        return FAIL(t->error, GLOAM_ERROR_IO, "%s %s (HTTP %ld)", url,
                    code == 404 ? "does not exist" : "could not be fetched", code);
    t->outcome->was_dropped = t->n_received > 0;
    return FAIL(t->error, GLOAM_ERROR_IO, "cannot download %s: %s", url, curl_easy_strerror(fault));
}

static gloam_status try_once(transfer *t) {
    t->handle = curl_easy_init();
    if (!t->handle)
        return FAIL_MEMORY(t->error);
    configure(t);
    const CURLcode fault = curl_easy_perform(t->handle);
    t->code = response_code(t);
    if (t->status == GLOAM_OK && (fault != CURLE_OK || t->code >= 300))
        t->status = explain(t, fault);
    curl_easy_cleanup(t->handle);
    return t->status == GLOAM_OK ? buffer_status(&t->outcome->next_page, t->error) : t->status;
}

static gloam_status pause_before_retry(const transfer *t, long seconds) {
    char message[96];
    snprintf(message, sizeof message, "the hub answered HTTP %ld; trying again in %ld s", t->code,
             seconds);
    t->client->log(message);
    for (const double end = clock_seconds() + (double)seconds; clock_seconds() < end;) {
        TRY(t->request->wait(t->request->user, t->error));
        clock_sleep(0.1);
    }
    return GLOAM_OK;
}

gloam_status http_get(http_outcome *outcome, const http_client *client, const http_request *request,
                      gloam_error *error) {
    *outcome = (http_outcome){0};
    for (int n_retries = 0;; n_retries++) {
        transfer t = {.client = client, .request = request, .outcome = outcome, .error = error};
        const gloam_status status = try_once(&t);
        const bool may_pass = t.code == 408 || t.code == 429 || t.code >= 500;
        if (status != GLOAM_ERROR_IO || !may_pass || n_retries == client->max_retries ||
            t.pause_seconds > MAX_PAUSE_SECONDS)
            return status;
        const long backoff = 1L << MIN(n_retries, MAX_BACKOFF_DOUBLINGS);
        TRY(pause_before_retry(&t, t.pause_seconds >= 0 ? t.pause_seconds : backoff));
    }
}

void http_append_path(buffer *url, const char *path) {
    while (*path) {
        const size_t length = strcspn(path, "/");
        char *escaped = length > 0 ? curl_easy_escape(NULL, path, (int)length) : NULL;
        url->failed |= length > 0 && !escaped;
        buffer_append_text(url, escaped ? escaped : "/");
        curl_free(escaped);
        path += length > 0 ? length : 1;
    }
}
