/* macOS unwires an idle process's buffers, even those of a residency set, and wiring a large model
 * again holds up the next token for seconds. So a thread repeats the request for residency. */
#include "backend/metal/metal.h"

/* The pages are lost after about a second, and timers fire late on a busy machine. */
static const double RENEWAL_SECONDS = 0.1;

static void renew(void *argument) {
    metal_backend *self = argument;
    keep_alive *renewals = &self->keep_alive;
    os_lock(&renewals->lock);
    while (!renewals->stops) {
        gpu_request_residency(self->gpu);
        os_wait_for(&renewals->wake, &renewals->lock, RENEWAL_SECONDS);
    }
    os_unlock(&renewals->lock);
}

static void destroy(keep_alive *renewals) {
    os_condition_destroy(&renewals->wake);
    os_mutex_destroy(&renewals->lock);
    *renewals = (keep_alive){0};
}

/* This waits for the first dispatch, so that a command that only makes a plan wires nothing. Also,
 * Metal never frees a residency set's memory in a process that has run nothing on the GPU. */
gloam_status metal_keep_resident(metal_backend *self, gloam_error *error) {
    keep_alive *renewals = &self->keep_alive;
    gpu_request_residency(self->gpu);
    if (renewals->thread)
        return GLOAM_OK;
    os_mutex_init(&renewals->lock);
    os_condition_init(&renewals->wake);
    const gloam_status status = os_thread_start(&renewals->thread, renew, self, error);
    if (status != GLOAM_OK)
        destroy(renewals);
    return status;
}

void metal_end_residency(metal_backend *self) {
    keep_alive *renewals = &self->keep_alive;
    if (!renewals->thread)
        return;
    os_lock(&renewals->lock);
    renewals->stops = true;
    os_wake_one(&renewals->wake);
    os_unlock(&renewals->lock);
    os_thread_join(renewals->thread);
    destroy(renewals);
}
