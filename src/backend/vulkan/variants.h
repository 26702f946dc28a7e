/* Vulkan's table of variants. */
#ifndef GLOAM_BACKEND_VULKAN_VARIANTS_H
#define GLOAM_BACKEND_VULKAN_VARIANTS_H

#include "backend/vulkan/products.h"

/* Fills in the back end's variants and its product_kernels. */
void vulkan_list_variants(vulkan_backend *);

/* The kernels of the variant that was chosen for an operation. */
const product_kernels *vulkan_kernels_of(const op *);

#endif
