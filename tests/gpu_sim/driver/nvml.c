// NVML. It shows every board in PCI order, whatever CUDA_VISIBLE_DEVICES says.
#include "sim.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "third_party/gpus/cuda/nvml/include/nvml.h"

enum { MAX_MIG_INSTANCES = 7, CONTEXT_BYTES = 300 << 20 };

static Node node;

static const Gpu *gpu_behind(nvmlDevice_t handle) { return (const Gpu *)handle; }

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
  Node fresh;
  read_node(&fresh);
  node = fresh;
  return node.nvml_error;
}

nvmlReturn_t nvmlInit(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t error) { return "from the simulated driver"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) {
  snprintf(version, size, "%s", node.driver);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
  *version = node.cuda;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) {
  *count = node.gpu_count ? node.gpus[node.gpu_count - 1].board + 1 : 0;
  return node.nvml_error ? NVML_ERROR_UNINITIALIZED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *handle) {
  for (Gpu *gpu = node.gpus; gpu < node.gpus + node.gpu_count; gpu++) {
    if (gpu->board != (int)index) continue;
    *handle = (nvmlDevice_t)gpu;
    return gpu->kind == KIND_LOST ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
  }
  return NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char *text, nvmlDevice_t *handle) {
  return nvmlDeviceGetHandleByIndex(strtol(strchr(text, ':') + 1, NULL, 16) - FIRST_PCI_BUS, handle);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t handle, char *uuid, unsigned size) {
  snprintf(uuid, size, "%s", gpu_behind(handle)->uuid);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t handle, char *name, unsigned size) {
  snprintf(name, size, "%s", gpu_behind(handle)->name);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t handle, nvmlMemory_t *memory) {
  const Gpu *gpu = gpu_behind(handle);
  *memory = (nvmlMemory_t){.total = gpu->total, .free = gpu->total - gpu->used, .used = gpu->used};
  return gpu->shows_memory ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t handle, nvmlUtilization_t *rates) {
  *rates = (nvmlUtilization_t){.gpu = gpu_behind(handle)->load};
  return gpu_behind(handle)->load == UNKNOWN ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t handle, int *major, int *minor) {
  *major = gpu_behind(handle)->major;
  *minor = gpu_behind(handle)->minor;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t handle, nvmlComputeMode_t *mode) {
  static const nvmlComputeMode_t MODES[] = {NVML_COMPUTEMODE_DEFAULT, NVML_COMPUTEMODE_PROHIBITED,
                                            NVML_COMPUTEMODE_EXCLUSIVE_PROCESS};
  *mode = MODES[gpu_behind(handle)->mode];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t handle, unsigned *current, unsigned *pending) {
  *current = *pending = NVML_DEVICE_MIG_ENABLE;
  return gpu_behind(handle)->kind == KIND_MIG_BOARD ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t handle, unsigned *count) {
  *count = MAX_MIG_INSTANCES;
  return NVML_SUCCESS;
}

// A board's instances follow it in the node's list.
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t handle, unsigned slot, nvmlDevice_t *instance) {
  const Gpu *board = gpu_behind(handle), *gpu = board + 1 + slot;
  if (gpu >= node.gpus + node.gpu_count || gpu->board != board->board) return NVML_ERROR_NOT_FOUND;
  *instance = (nvmlDevice_t)gpu;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t from, nvmlDevice_t to, nvmlGpuP2PCapsIndex_t capability,
                                    nvmlGpuP2PStatus_t *status) {
  bool is_linked = has_link(gpu_behind(from)) && has_link(gpu_behind(to));
  *status = is_linked ? NVML_P2P_STATUS_OK : NVML_P2P_STATUS_NOT_SUPPORTED;
  return NVML_SUCCESS;
}

// Those in the node's description, and one that really has a context on the GPU.
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t handle, unsigned *count, nvmlProcessInfo_t *list) {
  nvmlProcessInfo_t found[MAX_PROCESSES + 1];
  unsigned room = *count, holder = context_holder(gpu_behind(handle));
  *count = 0;
  for (const Process *process = node.processes; process < node.processes + node.process_count; process++) {
    if (&node.gpus[process->gpu] != gpu_behind(handle)) continue;
    found[(*count)++] = (nvmlProcessInfo_t){.pid = process->pid, .usedGpuMemory = process->bytes};
  }
  if (holder) found[(*count)++] = (nvmlProcessInfo_t){.pid = holder, .usedGpuMemory = CONTEXT_BYTES};
  if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
  for (unsigned i = 0; i < *count; i++) list[i] = found[i];
  return NVML_SUCCESS;
}

// XLA asks about the links: PCIe 4 with 16 lanes, and no NVLink.

nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t handle, unsigned *generation) {
  *generation = 4;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t handle, unsigned *lanes) {
  *lanes = 16;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t handle, int count, nvmlFieldValue_t *fields) {
  for (int i = 0; i < count; i++) {
    fields[i].nvmlReturn = NVML_SUCCESS;
    fields[i].valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
    fields[i].value.ullVal = 0;
  }
  return NVML_SUCCESS;
}
