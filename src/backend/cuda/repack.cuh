/* From GGUF blocks to the tiles of packed.cuh, on the card. */
#pragma once

#include "backend/cuda/device.cuh"

/* F32, F16, BF16 and the coded types; the host turns any other into F32 first. */
bool can_repack(tensor_type);

/* `rows` holds STRIP_ROWS rows for each strip; rows of zero bytes stand for those past the end. */
void launch_repack(Device &, uint8_t *strips, const uint8_t *rows, tensor_type, int n_in,
                   int n_strips);
