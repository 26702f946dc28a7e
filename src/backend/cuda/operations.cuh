/* What the table of variants is made of. */
#pragma once

#include "backend/cuda/device.cuh"

/* Which tensor-core instructions a kernel uses: every card's, or Hopper's. */
enum class Cores { MMA, WGMMA };

void run_embed(backend *, const op *);
void run_normalize(backend *, const op *);
void run_epilogue(backend *, const op *);

void run_project(Device &, const op &, Cores);
void run_project_by_strips(Device &, const op &);
size_t project_bytes(const backend *, const op *);

void run_index(Device &, const op &, Cores);
const char *index_unsupported(const backend *, const op *);
size_t index_bytes(const backend *, const op *);

void run_attend_decode(Device &, const op &, Cores);
size_t attend_decode_bytes(const backend *, const op *);
void run_attend_absorbed(Device &, const op &, Cores);
size_t attend_absorbed_bytes(const backend *, const op *);

void run_attend_expanded(Device &, const op &, Cores);
size_t attend_expanded_bytes(const backend *, const op *);
const char *expanded_unsupported(const op &);

void run_grouped(backend *, const op *);
const char *grouped_unsupported(const backend *, const op *);
size_t grouped_bytes(const backend *, const op *);

void run_route(backend *, const op *);
size_t route_bytes(const backend *, const op *);

void run_experts(Device &, const op &, Cores, bool fused);
void run_experts_by_strips(Device &, const op &);
size_t experts_by_strips_bytes(const backend *, const op *);
size_t experts_fused_bytes(const backend *, const op *);
size_t experts_unfused_bytes(const backend *, const op *);

void run_sample(backend *, const op *);
size_t sample_bytes(const backend *, const op *);

void list_variants(Device &);
gloam_status measure_peak(backend *, peak_rates *, gloam_error *);
