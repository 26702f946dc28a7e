#include "backend/cuda/device.cuh"

gloam_status Device::report(gloam_error *error) {
    const cudaError_t first = fault;
    if (first == cudaSuccess)
        return GLOAM_OK;
    fault = cudaSuccess;
    cudaGetLastError();
    return FAIL(error, first == cudaErrorMemoryAllocation ? GLOAM_ERROR_MEMORY : GLOAM_ERROR_DEVICE,
                "CUDA: %s", cudaGetErrorString(first));
}

/* Kernels can overlap only if they agree on how a multiprocessor's memory is divided. */
void Device::configure(const void *kernel) {
    cudaFuncAttributes attributes = {};
    note(cudaFuncGetAttributes(&attributes, kernel));
    note(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              card_shared_limit - (int)attributes.sharedSizeBytes));
    note(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                              100 /* percent */));
}
