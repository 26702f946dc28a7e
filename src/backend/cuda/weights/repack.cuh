/* From GGUF blocks to the tiles of packed.cuh, on the card. */
#pragma once

#include "backend/cuda/device.cuh"

/* `rows` holds STRIP_ROWS rows for each strip; rows of zero bytes stand for those past the end. */
void launch_repack(Device &, uint8_t *strips, const uint8_t *rows, tensor_type, int n_in,
                   int n_strips);

/* The part of launch_repack() for the table and trellis types. The grid is (strips, tiles). */
void launch_repack_subblocks(Device &, dim3 grid, uint8_t *strips, const uint8_t *rows, tensor_type,
                             int n_in);
