#include "runtime/sampler.h"

#include <math.h>
#include <stdlib.h>

#include "base/os/clock.h"

struct sampler {
    runtime_request *request;
    bool prepares_masks;
    os_thread *thread;

    os_mutex lock; /* It guards the fields below. */
    os_condition changed;
    step_output output;
    step_result result;
    bool has_output, is_closing;
};

/* Once the result is out, the engine's thread may change the request. It leaves the matcher alone,
 * since a request that needs a mask comes back here for its next token. */
static void take_output(sampler *self) {
    runtime_request *request = self->request;
    os_unlock(&self->lock);
    const step_result result = request_take_output(request, &self->output);
    const bool needs_mask = self->prepares_masks && result.status == GLOAM_OK && !result.is_over &&
                            constraints_need_mask(&request->constraints, &request->transcript);
    os_lock(&self->lock);
    self->result = result;
    self->has_output = false;
    os_wake_all(&self->changed);
    if (!needs_mask)
        return;
    os_unlock(&self->lock);
    matcher_prepare_mask(&request->constraints.matcher);
    os_lock(&self->lock);
}

static void run(void *argument) {
    sampler *self = argument;
    os_lock(&self->lock);
    while (!self->is_closing) {
        if (self->has_output)
            take_output(self);
        else
            os_wait(&self->changed, &self->lock);
    }
    os_unlock(&self->lock);
}

gloam_status sampler_open(sampler **opened, runtime_request *request, bool prepares_masks,
                          gloam_error *error) {
    sampler *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (sampler){.request = request, .prepares_masks = prepares_masks};
    os_mutex_init(&self->lock);
    os_condition_init(&self->changed);
    const gloam_status status = os_thread_start(&self->thread, run, self, error);
    if (status == GLOAM_OK)
        *opened = self;
    else
        sampler_close(self);
    return status;
}

void sampler_close(sampler *self) {
    if (!self)
        return;
    os_lock(&self->lock);
    self->is_closing = true;
    os_wake_all(&self->changed);
    os_unlock(&self->lock);
    os_thread_join(self->thread);
    os_condition_destroy(&self->changed);
    os_mutex_destroy(&self->lock);
    free(self);
}

void sampler_submit(sampler *self, const step_output *output) {
    os_lock(&self->lock);
    self->output = *output;
    self->has_output = true;
    os_unlock(&self->lock);
    os_wake_all(&self->changed);
}

bool sampler_collect(step_result *result, sampler *self, double deadline) {
    os_lock(&self->lock);
    while (self->has_output && clock_seconds() < deadline)
        os_wait_for(&self->changed, &self->lock, fmin(fmax(deadline - clock_seconds(), 0), 1));
    const bool is_done = !self->has_output;
    if (is_done)
        *result = self->result;
    os_unlock(&self->lock);
    return is_done;
}
