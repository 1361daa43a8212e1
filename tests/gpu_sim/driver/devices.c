// Which GPUs CUDA gives to this process, in which order, and what it says about each.
#include "sim.h"

#include <cuda_runtime_api.h>
#include <cuda.h>
#include <ctype.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_CUDA_WITH_SEVERAL_MIG_INSTANCES = 12080 };

typedef struct {
  const Gpu *gpus[MAX_GPUS];
  int count;
} List;

static List visible;

const Gpu *gpu_of(int device) { return visible.gpus[device]; }

// The boards as an index in CUDA_VISIBLE_DEVICES counts them: by PCI slot, or else the fastest first.
static List boards_in_order(const Node *node) {
  const char *order = getenv("CUDA_DEVICE_ORDER");
  bool by_slot = order && strcmp(order, "PCI_BUS_ID") == 0;
  List boards = {0};
  for (const Gpu *gpu = node->gpus; gpu < node->gpus + node->gpu_count; gpu++) {
    if (gpu->kind != KIND_WHOLE && gpu->kind != KIND_MIG_BOARD) continue;
    int place = boards.count++;
    for (; !by_slot && place > 0 && boards.gpus[place - 1]->multiprocessors < gpu->multiprocessors; place--) {
      boards.gpus[place] = boards.gpus[place - 1];
    }
    boards.gpus[place] = gpu;
  }
  return boards;
}

static const Gpu *named_by(const char *entry, const Node *node) {
  if (isdigit(entry[0])) {
    List boards = boards_in_order(node);
    return atoi(entry) < boards.count ? boards.gpus[atoi(entry)] : NULL;
  }
  const Gpu *found = NULL;
  for (const Gpu *gpu = node->gpus; gpu < node->gpus + node->gpu_count; gpu++) {
    if (strncmp(gpu->uuid, entry, strlen(entry)) != 0) continue;
    if (found) return NULL;  // a prefix must be unique
    found = gpu;
  }
  return found;
}

// The list ends at its first entry that names no GPU.
static List granted(const Node *node) {
  const char *grant = getenv("CUDA_VISIBLE_DEVICES");
  if (!grant) return boards_in_order(node);
  List list = {0};
  char *copy = strdup(grant), *rest = copy;
  while (rest && list.count < MAX_GPUS) {
    const char *entry = strsep(&rest, ",");
    const Gpu *gpu = entry[0] ? named_by(entry, node) : NULL;
    if (!gpu) break;
    list.gpus[list.count++] = gpu;
  }
  free(copy);
  return list;
}

static void enumerate(void) {
  const Node *node = node_at_start();
  List list = granted(node);
  for (int i = 0; i < list.count; i++) {
    for (const Gpu *gpu = node->gpus; gpu < node->gpus + node->gpu_count && visible.count < MAX_GPUS; gpu++) {
      bool is_its_instance = list.gpus[i]->kind == KIND_MIG_BOARD && gpu->board == list.gpus[i]->board;
      if (gpu->kind != KIND_MIG_BOARD && (gpu == list.gpus[i] || is_its_instance)) {
        visible.gpus[visible.count++] = gpu;
      }
    }
  }
  // Before driver 570, a process that sees a MIG instance gets the first one and nothing else.
  for (int i = 0; i < visible.count && node->cuda < FIRST_CUDA_WITH_SEVERAL_MIG_INSTANCES; i++) {
    if (visible.gpus[i]->kind == KIND_MIG_INSTANCE) visible = (List){{visible.gpus[i]}, 1};
  }
}

CUresult cuInit(unsigned flags) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (node_at_start()->nvml_error) return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
  pthread_once(&once, enumerate);
  return visible.count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
  CUresult result = cuInit(0);
  *count = visible.count;
  return result;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return ordinal < visible.count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  snprintf(name, size, "%s", gpu_of(device)->name);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  const char *text = gpu_of(device)->uuid + strlen("GPU-");
  for (size_t i = 0; i < sizeof uuid->bytes; i++, text += 2) {
    text += *text == '-';
    sscanf(text, "%2hhx", (unsigned char *)&uuid->bytes[i]);
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *text, int size, CUdevice device) {
  snprintf(text, size, "0000:%02x:00.0", FIRST_PCI_BUS + gpu_of(device)->board);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  *bytes = gpu_of(device)->total;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  *version = node_at_start()->cuda;
  return CUDA_SUCCESS;
}

bool has_link(const Gpu *gpu) { return gpu->kind == KIND_WHOLE && gpu->link != LINK_VIA_HOST; }

CUresult cuDeviceCanAccessPeer(int *can, CUdevice from, CUdevice to) {
  *can = from != to && has_link(gpu_of(from)) && has_link(gpu_of(to));
  return CUDA_SUCCESS;
}

// What the node does not describe is as on an A100.
static int attribute(CUdevice_attribute which, int device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return gpu_of(device)->major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return gpu_of(device)->minor;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return gpu_of(device)->multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 0x7fffffff;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 166912;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 167936;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: return 65536;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1200000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 40 << 20;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  *value = attribute(which, device);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  switch (error) {
    case CUDA_ERROR_OUT_OF_MEMORY: *name = "CUDA_ERROR_OUT_OF_MEMORY"; break;
    case CUDA_ERROR_NO_DEVICE: *name = "CUDA_ERROR_NO_DEVICE"; break;
    case CUDA_ERROR_DEVICE_UNAVAILABLE: *name = "CUDA_ERROR_DEVICE_UNAVAILABLE"; break;
    case CUDA_ERROR_INVALID_HANDLE: *name = "CUDA_ERROR_INVALID_HANDLE"; break;
    case CUDA_ERROR_NO_BINARY_FOR_GPU: *name = "CUDA_ERROR_NO_BINARY_FOR_GPU"; break;
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION: *name = "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"; break;
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; break;
    default: *name = "CUDA_ERROR_UNKNOWN";
  }
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "from the simulated driver";
  return CUDA_SUCCESS;
}

// The runtime API asks the same questions under other names.

const char *cudaGetErrorName(cudaError_t error) { return "cudaError"; }

const char *cudaGetErrorString(cudaError_t error) { return "from the simulated driver"; }

cudaError_t cudaGetDeviceCount(int *count) { return (cudaError_t)cuDeviceGetCount(count); }

cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
  return (cudaError_t)cuDeviceGetAttribute(value, (CUdevice_attribute)which, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
#define ATTRIBUTE(name) attribute(CU_DEVICE_ATTRIBUTE_##name, device)
  *properties = (struct cudaDeviceProp){
      .totalGlobalMem = gpu_of(device)->total,
      .major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR),
      .minor = ATTRIBUTE(COMPUTE_CAPABILITY_MINOR),
      .multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT),
      .warpSize = ATTRIBUTE(WARP_SIZE),
      .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
      .maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR),
      .maxThreadsDim = {ATTRIBUTE(MAX_BLOCK_DIM_X), ATTRIBUTE(MAX_BLOCK_DIM_Y), ATTRIBUTE(MAX_BLOCK_DIM_Z)},
      .maxGridSize = {ATTRIBUTE(MAX_GRID_DIM_X), ATTRIBUTE(MAX_GRID_DIM_Y), ATTRIBUTE(MAX_GRID_DIM_Z)},
      .sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerMultiprocessor = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .regsPerBlock = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR),
      .clockRate = ATTRIBUTE(CLOCK_RATE),
      .memoryClockRate = ATTRIBUTE(MEMORY_CLOCK_RATE),
      .memoryBusWidth = ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH),
      .l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE),
  };
#undef ATTRIBUTE
  return (cudaError_t)cuDeviceGetName(properties->name, sizeof properties->name, device);
}
