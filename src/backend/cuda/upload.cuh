/* The back end's `upload` and its companions. */
#pragma once

#include "backend/cuda/device.cuh"

gloam_status uploader_open(Device &, int n_threads, gloam_error *);
void uploader_close(Device &);

gloam_status upload_matrix(backend *, matrix *uploaded, const matrix *host, gloam_error *);
void discard_matrix(backend *, matrix *uploaded);
size_t upload_bytes(const backend *, const matrix *host);
