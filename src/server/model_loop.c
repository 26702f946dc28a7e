#include "server/model_loop.h"

#include "base/os/memory.h"
#include "engine/identity.h"
#include "model/model.h"

static const double IDLE_SECONDS = 0.1; /* How often `stop` is read while nothing is loaded. */

gloam_status server_attach_model(server *self, const loaded_model *loaded, const char *name,
                                 gloam_error *error) {
    const server_options *options = &self->options;
    self->model = loaded->model;
    self->engine = loaded->engine;
    self->defaults = loaded->defaults;
    self->model_name = json_of_any_bytes(view_of(name));
    const digest identity = identity_of(self->model, self->engine, &loaded->settings);
    const runtime_options wanted = {true, options->max_waiting, options->disk, identity,
                                    options->log};
    TRY(runtime_open(&self->runtime, self->model, loaded->engine, &wanted, error));
    TRY(turn_cache_create(&self->turns, identity, &options->disk, error));
    const engine_plan *plan = engine_plan_of(self->engine);
    options->log("requests at once: %d, of up to %d tokens each, with a pool of %lld",
                 plan->n_sequences, plan->context, (long long)plan->n_pages * PAGE_ROWS);
    return GLOAM_OK;
}

void server_detach_model(server *self) {
    runtime_close(self->runtime);
    turn_cache_free(self->turns);
    json_decref(self->model_name);
    if (self->catalog) {
        engine_close(self->engine);
        model_close(self->model);
        buffer_free(&self->model_id);
        os_trim_heaps();
    }
    self->runtime = NULL;
    self->turns = NULL;
    self->model_name = NULL;
    self->engine = NULL;
    self->model = NULL;
}

/* Loads the model of `model_id`, and tells the requests that wait for it how that went. */
static bool load(server *self) {
    const char *id = buffer_text(&self->model_id);
    self->options.log("loading %s", id);
    loaded_model loaded = {0};
    gloam_error error;
    gloam_status status = self->catalog->load(&loaded, id, self->catalog->user, &error);
    self->model = loaded.model;
    self->engine = loaded.engine;
    if (status == GLOAM_OK)
        status = server_attach_model(self, &loaded, id, &error);
    if (status == GLOAM_OK) {
        switcher_open(self->switcher, id);
        return true;
    }
    error_prefix(&error, "cannot load %s", id);
    self->options.log("%s", error.message);
    switcher_refuse(self->switcher, id, &error);
    return false;
}

typedef struct {
    server *server;
    const atomic_bool *stop;
    bool is_closed; /* The model admits no requests, and has none. */
} stop_check;

/* A model whose files have changed leaves too, so that the next request loads it again. */
static bool should_stop(void *user) {
    stop_check *self = user;
    const server *owner = self->server;
    if (owner->catalog && !self->is_closed && !*self->stop)
        self->is_closed = switcher_try_close(owner->switcher,
                                             owner->n_exchanges == 0 &&
                                                 model_check_files(owner->model, NULL) != GLOAM_OK);
    return self->is_closed || *self->stop;
}

/* Returns true if the model has made way for another. */
static bool run_requests(server *self, const atomic_bool *stop) {
    stop_check present = {self, stop, false};
    runtime_run(self->runtime, should_stop, &present);
    return present.is_closed;
}

void server_run_model_loop(server *self, const atomic_bool *stop) {
    if (!self->catalog) {
        run_requests(self, stop);
        return;
    }
    while (!*stop) {
        if (!switcher_next(&self->model_id, self->switcher, IDLE_SECONDS))
            continue;
        if (load(self)) {
            if (!run_requests(self, stop))
                break;
            self->options.log("unloading %s", buffer_text(&self->model_id));
        }
        server_detach_model(self);
    }
    switcher_stop(self->switcher);
}
