/* Timing work on the device. */
#ifndef GLOAM_BACKEND_VULKAN_TIMING_H
#define GLOAM_BACKEND_VULKAN_TIMING_H

#include "backend/vulkan/state.h"

/* A stopwatch times `n_laps` stretches of commands. Starting and ending it are outside recordings.
 */
VkQueryPool vulkan_start_stopwatch(vulkan_backend *, size_t n_laps);

/* Marks the start of a lap, or with `n_laps` the end of the last. */
void vulkan_mark_lap(vulkan_backend *, VkQueryPool, size_t lap);

/* Waits, and gives each lap's time. They are zeros after a failure. */
void vulkan_end_stopwatch(double *seconds, vulkan_backend *, VkQueryPool, size_t n_laps);

gloam_status vulkan_measure_peak(backend *, peak_rates *, gloam_error *);

#endif
