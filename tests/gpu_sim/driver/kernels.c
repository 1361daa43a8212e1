// Modules, kernels and streams. A kernel is counted and does nothing, and a stream has always finished.
#include "sim.h"

#include <cuda_runtime_api.h>
#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS_PER_BLOCK = 1024, BLOCKS_PER_MULTIPROCESSOR = 2, ENTRY_PTX = 1 };
static const uint32_t FATBIN_MAGIC = 0xba55ed50;

// A fat binary holds one entry for each GPU generation: machine code, or PTX for the driver to compile.
typedef struct {
  uint32_t magic;
  uint16_t version, header_size;
  uint64_t size;
} Fatbin;

typedef struct {
  uint16_t kind, version;
  uint32_t header_size;
  uint64_t size;
  uint32_t reserved[2];
  uint16_t ptx_minor, ptx_major;
  uint32_t architecture;  // 89 is compute capability 8.9
} Entry;

__thread long launched_kernels;

long count_launched_kernels(void) { return launched_kernels; }

// CUDA 12.n reads PTX up to 8.n.
static bool driver_reads(const Entry *ptx) {
  return (ptx->ptx_major + 4) * 1000 + ptx->ptx_minor * 10 <= node_at_start()->cuda;
}

// Whether the GPU can run this module. It is judged from the real code in TensorFlow's wheel.
static CUresult check_module(const char *image, const Gpu *gpu) {
  Fatbin fatbin;
  Entry entry;
  memcpy(&fatbin, image, sizeof fatbin);
  if (fatbin.magic != FATBIN_MAGIC) return CUDA_SUCCESS;
  CUresult result = CUDA_ERROR_NO_BINARY_FOR_GPU;
  for (size_t at = 0; at < fatbin.size; at += entry.header_size + entry.size) {
    memcpy(&entry, image + fatbin.header_size + at, sizeof entry);
    if ((int)entry.architecture > 10 * gpu->major + gpu->minor) continue;
    if (entry.kind == ENTRY_PTX) {
      result = driver_reads(&entry) ? CUDA_SUCCESS : CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    } else if ((int)entry.architecture / 10 == gpu->major) {
      return CUDA_SUCCESS;
    }
  }
  if (result == CUDA_SUCCESS) record("compiled PTX");
  return result;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  CUresult result = check_module(image, gpu_of(current_device()));
  *module = result == CUDA_SUCCESS ? malloc(1) : NULL;
  return result;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra) {
  launched_kernels++;
  return function ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
  function(argument);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS_PER_BLOCK : 0;
  return CUDA_SUCCESS;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
  const Gpu *gpu = gpu_of(current_device());
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = MAX_THREADS_PER_BLOCK,
      .numRegs = 32,
      .ptxVersion = 10 * gpu->major + gpu->minor,
      .binaryVersion = 10 * gpu->major + gpu->minor,
      .maxDynamicSharedSizeBytes = 49152,
  };
  return cudaSuccess;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
  *blocks = BLOCKS_PER_MULTIPROCESSOR;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, CUfunction function, int threads,
                                                              size_t shared_bytes, unsigned flags) {
  return cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags) {
  return (cudaError_t)cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, NULL, threads, shared_bytes);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  *milliseconds = 0.01f;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return (cudaError_t)cuCtxGetStreamPriorityRange(least, greatest);
}
