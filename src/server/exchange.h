/* An exchange is one HTTP request and its response. It lives on its connection's thread. */
#ifndef GLOAM_SERVER_EXCHANGE_H
#define GLOAM_SERVER_EXCHANGE_H

#include <microhttpd.h>

#include "runtime/runtime.h"
#include "server/bodies.h"
#include "server/catalog.h"
#include "server/connections.h"
#include "server/options.h"
#include "server/switcher.h"

typedef struct server {
    server_options options;
    os_socket socket; /* Until the daemon takes it. */
    int64_t started;
    connections *connections;
    atomic_int n_connections, n_exchanges;
    atomic_size_t body_bytes;     /* What all bodies in memory are charged together. */
    os_mutex decoder_lock;        /* It is held while an image is decoded. */
    const model_catalog *catalog; /* Both are NULL if the server has one model for good. */
    switcher *switcher;

    /* The loaded model. An exchange reads these only while it holds that model. */
    buffer model_id; /* In the catalog. */
    json_t *model_name;
    gloam_model *model;
    engine *engine;
    parameter_defaults defaults;
    runtime *runtime;
    turn_cache *turns;
} server;

typedef struct exchange exchange;

typedef struct {
    const char *method, *path;
    const protocol *protocol; /* The API of its body and its errors. */
    /* Queues the response, unless it fails. */
    gloam_status (*answer)(exchange *, gloam_error *);
    bool needs_no_key;
    const char *content_type, *text; /* For a file of the chat page. */
} route;

/* A choice whose request has been read, and not yet freed. */
typedef struct {
    runtime_request request;
    prompt_encoder encoder;
} open_choice;

enum { MAX_OPEN_CHOICES = 16 };

struct exchange {
    server *server;
    struct MHD_Connection *connection;
    const route *route; /* NULL for an unknown path. */
    const char *path;   /* Set while the route answers. */
    failure refusal;    /* Decided before the body has been read in full. */
    digest scope;       /* The hash of the caller's API key. */
    buffer body;
    size_t body_bytes; /* Still set after the body is freed. */
    body_charge charge;
    bool is_unread; /* It was refused before its body was read. */
    model_ticket ticket;
    double start;
    unsigned http_status; /* 0 until a response is queued. */

    response response;
    image_list images; /* Those of its body. */
    /* A ring of the choices from response.choice_index up to n_choices_opened. */
    open_choice choices[MAX_OPEN_CHOICES];
    size_t n_choices_opened;
    size_t n_flushed; /* Bytes of the response's events that have been sent. */
    double next_poll; /* When to check again that the client is still there. */
};

static inline open_choice *exchange_choice(exchange *self, size_t index) {
    return &self->choices[index % MAX_OPEN_CHOICES];
}

/* Returns NULL if memory has run out. */
exchange *exchange_create(server *, struct MHD_Connection *, const route *);

/* Cancels its requests, waits until the runtime has let go of them, and logs the outcome. */
void exchange_free(exchange *);

/* These queue a response. They take over an MHD_Response or a JSON value, which may be NULL. */
void exchange_queue(exchange *, unsigned http_status, const char *content_type,
                    struct MHD_Response *);
void exchange_send(exchange *, unsigned http_status, const char *content_type, const buffer *);
void exchange_send_json(exchange *, unsigned http_status, json_t *value);
void exchange_refuse(exchange *, failure);

/* Holds the model of that name until the exchange ends, and waits for it to be loaded. A server
 * with one model takes any name. */
gloam_status exchange_hold_model(exchange *, const char *name, gloam_error *);

/* Holds whichever model is loaded. False if none is. */
bool exchange_hold_loaded(exchange *);

/* Appends the id that a name has in the server's catalog, or else refuses the exchange. */
gloam_status exchange_find_model(buffer *id, exchange *, const char *name, gloam_error *);

bool exchange_client_has_left(const exchange *);

/* A client that waits for the model is not idle, so its connection then has no timeout. */
void exchange_set_waiting(exchange *, bool is_waiting);

/* Parses the body, translates it into response.body, and holds the model that it names. */
gloam_status exchange_read_body(exchange *, const request_rules *, gloam_error *);

#endif
