// cuBLAS and cuDNN: the answers that TensorFlow needs before it calls them. The calls themselves do nothing.
#include "sim.h"

#include <stdlib.h>
#include <string.h>

#include "third_party/gpus/cudnn/include/cudnn.h"

enum { CUBLAS_VERSION = 120901, CUBLAS_HEURISTIC_SIZE = 96, DESCRIPTOR_SIZE = 64, SMALL_WORKSPACE = 1024 };

static int part_of_version(int version, libraryPropertyType part) {
  return part == MAJOR_VERSION ? version / 10000 : part == MINOR_VERSION ? version / 100 % 100 : version % 100;
}

// The wheel's cuBLAS headers compile only as C++, so these have plain types. 0 is success.

int cublasGetProperty(libraryPropertyType part, int *value) {
  *value = part_of_version(CUBLAS_VERSION, part);
  return 0;
}

int cublasGetVersion_v2(void *handle, int *version) {
  *version = CUBLAS_VERSION;
  return 0;
}

int cublasGetMathMode(void *handle, int *mode) {
  *mode = 0;
  return 0;
}

int cublasGetPointerMode_v2(void *handle, int *mode) {
  *mode = 0;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  memset(results, 0, CUBLAS_HEURISTIC_SIZE);
  *found = 1;
  return 0;
}

size_t cudnnGetVersion(void) { return node_at_start()->cudnn; }

size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }

const char *cudnnGetErrorString(cudnnStatus_t status) { return "from the simulated driver"; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int *value) {
  *value = part_of_version(node_at_start()->cudnn, part);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *made) {
  *made = calloc(1, DESCRIPTOR_SIZE);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  free(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

// Every operation has exactly one engine, which needs no workspace.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor,
                                       cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                       int64_t wanted, int64_t *found, void *values) {
  bool is_number = type == CUDNN_TYPE_INT64;
  if (found) {
    *found = is_number || name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE ||
             name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG;
  }
  if (is_number && wanted && values) *(int64_t *)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(const cudnnTensorDescriptor_t descriptor, int wanted,
                                         cudnnDataType_t *type, int *rank, int lengths[], int strides[]) {
  *type = CUDNN_DATA_FLOAT;
  *rank = wanted;
  for (int axis = 0; axis < wanted; axis++) lengths[axis] = strides[axis] = 1;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t handle, size_t *size) {
  *size = SMALL_WORKSPACE;
  return CUDNN_STATUS_SUCCESS;
}

// TensorFlow compares the size of a recurrent layer's weights with its own count, so the descriptor keeps it.
struct cudnnRNNStruct {
  size_t weight_bytes;
};

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t algorithm, cudnnRNNMode_t cell,
                                       cudnnRNNBiasMode_t bias, cudnnDirectionMode_t direction,
                                       cudnnRNNInputMode_t input_mode, cudnnDataType_t type,
                                       cudnnDataType_t precision, cudnnMathType_t math, int32_t inputs,
                                       int32_t units, int32_t projection, int32_t layers,
                                       cudnnDropoutDescriptor_t dropout, uint32_t flags) {
  size_t gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
  size_t width = type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
  rnn->weight_bytes = gates * units * (inputs + units + 2) * width;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, size_t *size) {
  *size = rnn->weight_bytes;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, cudnnForwardMode_t mode,
                                        cudnnRNNDataDescriptor_t data, size_t *workspace, size_t *reserve) {
  *workspace = SMALL_WORKSPACE;
  if (reserve) *reserve = SMALL_WORKSPACE;
  return CUDNN_STATUS_SUCCESS;
}
