/* The back end's `upload` and its companions. */
#pragma once

#include "backend/cuda/device.cuh"

extern "C" {
#include "base/os/mapping.h"
}

gloam_status uploader_open(Device &, int n_threads, gloam_error *);
void uploader_close(Device &);

gloam_status upload_matrix(backend *, matrix *uploaded, const matrix *host, gloam_error *);
void discard_matrix(backend *, matrix *uploaded);
size_t upload_bytes(const backend *, const matrix *host);

/* These serve experts that are copied while a model runs, as GGUF rows padded to whole strips. */
size_t travelling_plane_bytes(const matrix &);
bool travels_unchanged(const matrix &); /* Such a matrix needs no gathering. */
void gather_planes(Device &, uint8_t *to, const matrix &, const int32_t *planes, int n_planes);

/* Brings a file into memory with all threads, where the driver would do so with one. */
void touch_pages(Device &, const mapped_file &);
