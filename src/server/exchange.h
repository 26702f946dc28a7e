/* The inside of the server: one request and its answer, on the connection's thread. */
#ifndef GLOAM_SERVER_EXCHANGE_H
#define GLOAM_SERVER_EXCHANGE_H

#include <microhttpd.h>

#include "runtime/runtime.h"
#include "server/bodies.h"
#include "server/connections.h"
#include "server/options.h"

typedef struct server {
    server_options options;
    os_socket socket; /* until the daemon takes it */
    json_t *model_name;
    const gloam_model *model;
    const engine *engine;
    int64_t started;
    runtime *runtime;
    connections *connections;
    turn_cache *turns;
    atomic_int n_connections, n_exchanges;
    atomic_size_t body_bytes; /* charged to all requests together */
} server;

typedef struct exchange exchange;

typedef struct {
    const char *method, *path;
    const protocol *protocol; /* of its body and its errors */
    /* Queues the answer, unless it fails. */
    gloam_status (*answer)(exchange *, gloam_error *);
    bool needs_no_key;
    const char *content_type, *text; /* of a part of the page */
} route;

struct exchange {
    server *server;
    struct MHD_Connection *connection;
    const route *route; /* or NULL */
    failure refusal;    /* settled by the headers */
    buffer body;
    size_t body_bytes; /* which outlasts the body */
    body_charge charge;
    bool is_unread; /* it was refused before its body was read */
    double start;
    unsigned http_status; /* 0 until an answer is queued */

    prompt_encoder encoder;
    runtime_request request;
    response response;
    size_t n_flushed; /* bytes of its events */
    double next_look; /* at whether the client is still there */
};

/* routes.c */

const route *route_at(const char *path); /* or NULL */

/* Answers a browser that asks whether its page may send a request. */
extern const route preflight_route;

/* exchange.c */

exchange *exchange_create(server *, struct MHD_Connection *, const route *); /* or NULL */

/* Cancels its request, and waits until the runtime has let go of it. */
void exchange_free(exchange *);

/* These queue an answer. exchange_send_json takes over the value. */
void exchange_send(exchange *, unsigned http_status, const char *content_type, const buffer *);
void exchange_send_json(exchange *, unsigned http_status, json_t *value);
void exchange_refuse(exchange *, failure);

/* Parses the body into response.body. */
gloam_status exchange_read_body(exchange *, const request_rules *, gloam_error *);

/* Fills the request from that. `n_extra_tokens` is as in a prompt_encoder. */
gloam_status exchange_read_request(exchange *, size_t n_extra_tokens, gloam_error *);

gloam_status exchange_generate(exchange *, gloam_error *);

#endif
