// Contexts: one for each device, and one current in each thread. An exclusive GPU takes one process's only.
#include "sim.h"

#include <cuda_runtime_api.h>
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_PUSHED = 16 };

struct CUctx_st {
  bool active;
};

static struct CUctx_st contexts[MAX_GPUS];
static __thread CUcontext current, pushed[MAX_PUSHED];
static __thread int pushed_count;

CUcontext context_of(int device) { return &contexts[device]; }

int current_device(void) { return current ? current - contexts : 0; }

// A process with a context holds a lock on the GPU's file, so other processes see it until it ends.
static int open_lock_file(const Gpu *gpu) {
  char path[PATH_MAX];
  node_path(path, sizeof path, gpu->uuid);
  return open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
}

// The id of a process that has a context on this GPU, or 0.
int context_holder(const Gpu *gpu) {
  struct flock lock = {.l_type = F_WRLCK};
  int file = open_lock_file(gpu);
  fcntl(file, F_OFD_GETLK, &lock);
  close(file);
  return lock.l_type == F_UNLCK ? 0 : lock.l_start;
}

static bool claim(const Gpu *gpu) {
  const Node *node = node_at_start();
  bool is_held = context_holder(gpu);
  for (int i = 0; i < node->process_count; i++) is_held |= &node->gpus[node->processes[i].gpu] == gpu;
  if (gpu->mode == MODE_PROHIBITED || (gpu->mode == MODE_EXCLUSIVE && is_held)) return false;
  // The place of the locked byte tells the process id. The file stays open, to keep the lock.
  struct flock lock = {.l_type = F_WRLCK, .l_start = getpid(), .l_len = 1};
  fcntl(open_lock_file(gpu), F_OFD_SETLK, &lock);
  record("context on %s", gpu->uuid);
  return true;
}

// The CPU twin needs TensorFlow's own library, which is loaded by the time of the first context.
static void install_cpu_twin(void) {
  void *library = dlopen("libgpu_sim_twin.so", RTLD_NOW);
  if (!library) {
    fprintf(stderr, "%s\n", dlerror());
    abort();
  }
  void (*install)(void) = dlsym(library, "install_cpu_twin");
  install();
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (!contexts[device].active && !claim(gpu_of(device))) return CUDA_ERROR_DEVICE_UNAVAILABLE;
  pthread_once(&once, install_cpu_twin);
  contexts[device].active = true;
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = contexts[device].active;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (pushed_count == MAX_PUSHED) return CUDA_ERROR_OUT_OF_MEMORY;
  pushed[pushed_count++] = current;
  return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  if (context) *context = current;
  return cuCtxSetCurrent(pushed_count ? pushed[--pushed_count] : NULL);
}

CUresult cuCtxGetDevice(CUdevice *device) {
  *device = current_device();
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { return cuCtxGetCurrent(context); }

cudaError_t cudaSetDevice(int device) { return (cudaError_t)cuCtxSetCurrent(&contexts[device]); }

cudaError_t cudaGetDevice(int *device) { return (cudaError_t)cuCtxGetDevice(device); }
