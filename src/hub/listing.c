#include "hub/listing.h"

#include "text/json.h"

enum { MAX_PAGE_BYTES = 32 << 20, MAX_PAGES = 100 };

typedef struct {
    const http_client *client;
    buffer url, body;
} api_call;

static gloam_status receive(void *user, size_t offset, const char *bytes, size_t n,
                            gloam_error *error) {
    api_call *call = user;
    if (offset + n > MAX_PAGE_BYTES)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is larger than the limit of %d MiB",
                    call->url.data, MAX_PAGE_BYTES >> 20);
    buffer_append(&call->body, bytes, n);
    return buffer_status(&call->body, error);
}

static gloam_status wait_for_page(void *user, gloam_error *error) {
    return progress_report(((const api_call *)user)->client->progress, 0, 0, error);
}

/* Afterwards the URL is the next page's, or empty. */
static gloam_status get_page(json_t **page, api_call *call, gloam_error *error) {
    TRY(buffer_status(&call->url, error));
    buffer_truncate(&call->body, 0);
    const http_request request = {call->url.data, 0, 0, receive, wait_for_page, call};
    http_outcome outcome;
    gloam_status status = http_get(&outcome, call->client, &request, error);
    *page = status == GLOAM_OK ? json_loadb(buffer_text(&call->body), call->body.length, 0, NULL)
                               : NULL;
    if (status == GLOAM_OK && !*page)
        status = FAIL(error, GLOAM_ERROR_IO, "%s did not answer with JSON", call->url.data);
    buffer_free(&call->url);
    call->url = outcome.next_page;
    return status;
}

static gloam_status read_commit(snapshot *model, api_call *call, gloam_error *error) {
    buffer_format(&call->url, "%s/api/models/%s/revision/main", call->client->endpoint,
                  model->name.repository);
    json_t *facts;
    TRY(get_page(&facts, call, error));
    const text_view commit = view_of_json(json_object_get(facts, "sha"));
    const bool is_sound = is_hash(commit.bytes, SHA1_DIGITS);
    if (is_sound)
        memcpy(model->commit, commit.bytes, SHA1_DIGITS);
    json_decref(facts);
    return is_sound ? GLOAM_OK
                    : FAIL(error, GLOAM_ERROR_INPUT, "the hub names no commit for %s",
                           model->name.repository);
}

static gloam_status read_tree(snapshot *model, api_call *call, gloam_error *error) {
    const text_view endpoint = view_of(call->client->endpoint);
    buffer_truncate(&call->url, 0);
    buffer_format(&call->url, "%s/api/models/%s/tree/%s?recursive=true", endpoint.bytes,
                  model->name.repository, model->commit);
    for (int n_pages = 0; n_pages < MAX_PAGES; n_pages++) {
        json_t *page;
        TRY(get_page(&page, call, error));
        const bool is_list = json_array_extend(model->tree, page) == 0;
        json_decref(page);
        if (is_list && call->url.length == 0)
            return GLOAM_OK;
        /* The token would go with a request for a page elsewhere. */
        if (!is_list || !view_starts_with(view_of_buffer(&call->url), endpoint) ||
            call->url.data[endpoint.length] != '/')
            break;
    }
    return FAIL(error, GLOAM_ERROR_INPUT,
                "the list of the files of %s is malformed, too long, or goes on at another host",
                model->name.repository);
}

gloam_status listing_fetch(snapshot *model, const http_client *client, gloam_error *error) {
    model->tree = json_array();
    api_call call = {.client = client};
    gloam_status status = model->tree ? read_commit(model, &call, error) : FAIL_MEMORY(error);
    if (status == GLOAM_OK)
        status = read_tree(model, &call, error);
    buffer_free(&call.url);
    buffer_free(&call.body);
    return status;
}
