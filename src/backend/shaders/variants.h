/* The table of variants of a back end that runs these shaders. */
#ifndef GLOAM_BACKEND_SHADERS_VARIANTS_H
#define GLOAM_BACKEND_SHADERS_VARIANTS_H

#include "backend/shaders/launch.h"

void shaders_list_variants(shader_backend *);

#endif
