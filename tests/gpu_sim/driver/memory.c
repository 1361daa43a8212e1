// Memory. It is all host memory, but each GPU is charged for its own and runs out as a real one does.
#include "sim.h"

#include <cuda_runtime_api.h>
#include <cuda.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

enum { MAX_BLOCKS = 8192, HOST = -1, GRANULARITY = 2 << 20 };

typedef struct {
  CUdeviceptr start;
  size_t size;
  int charged_to, owner;  // a device, or HOST
} Block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block blocks[MAX_BLOCKS];
static int block_count;
static size_t charged[MAX_GPUS];

static size_t free_bytes(int device) { return gpu_of(device)->total - gpu_of(device)->used - charged[device]; }

// Call it with the lock held.
static Block *find(CUdeviceptr address) {
  for (Block *block = blocks; block < blocks + block_count; block++) {
    if (address >= block->start && address < block->start + block->size) return block;
  }
  return NULL;
}

// A copy of the block that holds this address. Its size is 0 if there is none.
static Block block_at(CUdeviceptr address) {
  pthread_mutex_lock(&lock);
  Block *found = find(address);
  Block copy = found ? *found : (Block){.owner = HOST};
  pthread_mutex_unlock(&lock);
  return copy;
}

static CUresult allocate(CUdeviceptr *address, size_t size, int device) {
  void *start = MAP_FAILED;
  pthread_mutex_lock(&lock);
  if (block_count < MAX_BLOCKS && (device == HOST || size <= free_bytes(device))) {
    start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  if (start != MAP_FAILED) {
    madvise(start, size, MADV_HUGEPAGE);  // or page faults take much of a step's time
    *address = (CUdeviceptr)start;
    blocks[block_count++] = (Block){*address, size, device, device};
    if (device != HOST) charged[device] += size;
  }
  pthread_mutex_unlock(&lock);
  return start == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  pthread_mutex_lock(&lock);
  Block *block = find(address);
  if (block) {
    munmap((void *)block->start, block->size);
    if (block->charged_to != HOST) charged[block->charged_to] -= block->size;
    *block = blocks[--block_count];
  }
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { return allocate(address, size, current_device()); }

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
  CUdeviceptr start = 0;
  CUresult result = allocate(&start, size, HOST);
  *address = (void *)start;
  return result;
}

CUresult cuMemFreeHost(void *address) { return cuMemFree((CUdeviceptr)address); }

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  *total = gpu_of(current_device())->total;
  *free = free_bytes(current_device());
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
  Block block = block_at(address);
  if (start) *start = block.start;
  if (size) *size = block.size;
  return block.size ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// TensorFlow asks who owns both ends of a copy between GPUs, and aborts if it gets no answer.
CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute which, CUdeviceptr address) {
  Block block = block_at(address);
  bool on_host = block.owner == HOST;
  if (!block.size) return CUDA_ERROR_INVALID_VALUE;
  switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)answer = context_of(on_host ? 0 : block.owner); break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *(unsigned *)answer = on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)answer = block.owner; break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(bool *)answer = false; break;
    default: break;
  }
  return CUDA_SUCCESS;
}

// TensorFlow takes GPU memory through the virtual memory calls. The handle is charged to the GPU, and the
// reserved range holds the bytes.

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  *granularity = GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
  bool on_device = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  return allocate(handle, size, on_device ? properties->location.id : HOST);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return cuMemFree(handle); }

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
  return allocate(address, size, HOST);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) { return cuMemFree(address); }

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  pthread_mutex_lock(&lock);
  find(address)->owner = find(handle)->owner;
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

// Copies and fills. The asynchronous ones are done before they return.

static CUresult copy(void *to, const void *from, size_t size) {
  memmove(to, from, size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { return copy((void *)to, from, size); }

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return copy(to, (void *)from, size); }

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  int source = block_at(from).owner, target = block_at(to).owner;
  copy((void *)to, (void *)from, size);
  bool crosses = size && source != target && source != HOST && target != HOST;
  if (crosses && (gpu_of(source)->link == LINK_CORRUPTS || gpu_of(target)->link == LINK_CORRUPTS)) {
    memset((void *)to, 0, size);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  return cuMemcpyHtoD(to, from, size);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  return cuMemcpyDtoH(to, from, size);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return cuMemcpyDtoD(to, from, size);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return cuMemcpyDtoD(to, from, size);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                           size_t size, CUstream stream) {
  return cuMemcpyDtoD(to, from, size);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  return (cudaError_t)copy(to, from, size);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return (cudaError_t)copy(to, from, size);
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) {
  memset((void *)to, value, count);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) {
  for (size_t i = 0; i < count; i++) ((unsigned *)to)[i] = value;
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return cuMemsetD8(to, value, count);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return cuMemsetD32(to, value, count);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t count, cudaStream_t stream) {
  return (cudaError_t)cuMemsetD8((CUdeviceptr)to, value, count);
}
