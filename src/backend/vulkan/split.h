/* Routed experts that the device holds only some of. */
#ifndef GLOAM_BACKEND_VULKAN_SPLIT_H
#define GLOAM_BACKEND_VULKAN_SPLIT_H

#include "backend/vulkan/state.h"

split_bytes vulkan_split_cost(const backend *, const struct expert_split *);
gloam_status vulkan_start_split(backend *, struct expert_split *, gloam_error *);
void vulkan_stop_split(vulkan_backend *);

/* Whether the operation needs the host. It then cannot be recorded. */
bool vulkan_is_split(const vulkan_backend *, const op *);
void vulkan_run_split(vulkan_backend *, const op *);

#endif
