// NCCL. The ranks really exchange their values, through a shared file, so it works between processes too.
#include "sim.h"

#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// The wheel has no nccl.h. These are the values of its enums.
enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5 };
enum { INT32 = 2, INT64 = 4, FLOAT16 = 6, FLOAT32 = 7, FLOAT64 = 8 };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM };
static const size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

enum { VERSION = 22705, SLOT_SIZE = 1 << 20, MAX_RANKS = 64, POLL_MICROSECONDS = 50 };

typedef struct {
  char file_name[128];
} UniqueId;

typedef struct {
  atomic_long arrivals;
  atomic_bool failed;
  atomic_int boards[MAX_RANKS];  // each rank's board plus one, or 0 until it has joined
  _Alignas(64) char slots[][SLOT_SIZE];
} Shared;

typedef struct {
  int rank, size;
  long arrivals_expected;
  Shared *shared;
} Communicator;

const char *ncclGetErrorString(int error) {
  return error == INVALID_USAGE ? "invalid usage (two ranks on one board)" : "from the simulated driver";
}

const char *ncclGetLastError(Communicator *communicator) { return ""; }

int ncclGetVersion(int *version) {
  *version = VERSION;
  return SUCCESS;
}

int ncclGetUniqueId(UniqueId *id) {
  static atomic_int count;
  *id = (UniqueId){0};
  snprintf(id->file_name, sizeof id->file_name, "nccl-%d-%ld-%d", getpid(), time(NULL), count++);
  return SUCCESS;
}

int ncclCommInitRank(Communicator **made, int size, UniqueId id, int rank) {
  char path[PATH_MAX];
  node_path(path, sizeof path, id.file_name);
  size_t bytes = sizeof(Shared) + (size_t)size * SLOT_SIZE;
  int file = open(path, O_RDWR | O_CREAT, 0600);
  if (size > MAX_RANKS || file < 0 || ftruncate(file, bytes)) return SYSTEM_ERROR;
  Shared *shared = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (shared == MAP_FAILED) return SYSTEM_ERROR;

  const Gpu *gpu = gpu_of(current_device());
  *made = malloc(sizeof **made);
  **made = (Communicator){.rank = rank, .size = size, .shared = shared};
  shared->boards[rank] = gpu->board + 1;
  for (int other = 0; other < size; other++) {
    if (other != rank && shared->boards[other] == shared->boards[rank]) shared->failed = true;
  }
  if (shared->failed) {
    record("NCCL refused two ranks on one board");
    return INVALID_USAGE;
  }
  if (rank == 0) record("NCCL communicator of %d", size);
  return SUCCESS;
}

int ncclCommAbort(Communicator *communicator) {
  communicator->shared->failed = true;
  return SUCCESS;
}

// Waits until every rank has come. Returns false if one never will.
static bool meet(Communicator *communicator) {
  Shared *shared = communicator->shared;
  shared->arrivals++;
  communicator->arrivals_expected += communicator->size;
  while (shared->arrivals < communicator->arrivals_expected) {
    if (shared->failed) return false;
    usleep(POLL_MICROSECONDS);
  }
  return true;
}

#define COMBINE(Type)                                                                       \
  for (size_t i = 0; i < bytes / sizeof(Type); i++) {                                       \
    Type a = ((Type *)total)[i], b = ((const Type *)more)[i];                               \
    Type extreme = (operation == MAXIMUM) == (a > b) ? a : b;                               \
    ((Type *)total)[i] = operation == SUM ? a + b : operation == PRODUCT ? a * b : extreme; \
  }

static bool combine(char *total, const char *more, size_t bytes, int type, int operation) {
  switch (type) {
    case INT32: COMBINE(int32_t) return true;
    case INT64: COMBINE(int64_t) return true;
    case FLOAT16: COMBINE(_Float16) return true;
    case FLOAT32: COMBINE(float) return true;
    case FLOAT64: COMBINE(double) return true;
    default: return false;
  }
}

typedef struct {
  enum { REDUCE, GATHER, BROADCAST } kind;
  int type, operation, root;
} Collective;

// Takes one rank's slot into the result, whose whole size for one rank is `bytes`.
static bool take(Collective collective, int rank, const char *slot, char *to, size_t part, size_t bytes) {
  if (collective.kind == REDUCE && rank > 0) return combine(to, slot, part, collective.type, collective.operation);
  if (collective.kind == GATHER) memcpy(to + rank * bytes, slot, part);
  else if (rank == collective.root) memcpy(to, slot, part);
  return true;
}

// A slot at a time, each rank writes its own values and then reads those of all.
static int exchange(Collective collective, const char *from, char *to, size_t count, Communicator *communicator) {
  Shared *shared = communicator->shared;
  size_t bytes = count * WIDTHS[collective.type];
  bool is_supported = true;
  for (size_t at = 0; at < bytes; at += SLOT_SIZE) {
    size_t part = bytes - at < SLOT_SIZE ? bytes - at : SLOT_SIZE;
    if (from) memcpy(shared->slots[communicator->rank], from + at, part);
    if (!meet(communicator)) return INVALID_USAGE;
    for (int rank = 0; to && rank < communicator->size; rank++) {
      is_supported &= take(collective, rank, shared->slots[rank], to + at, part, bytes);
    }
    if (!meet(communicator)) return INVALID_USAGE;
  }
  return is_supported ? SUCCESS : INVALID_ARGUMENT;
}

int ncclAllReduce(const char *from, char *to, size_t count, int type, int operation, Communicator *communicator,
                  void *stream) {
  return exchange((Collective){REDUCE, type, operation, 0}, from, to, count, communicator);
}

int ncclReduce(const char *from, char *to, size_t count, int type, int operation, int root,
               Communicator *communicator, void *stream) {
  return ncclAllReduce(from, communicator->rank == root ? to : NULL, count, type, operation, communicator, stream);
}

int ncclAllGather(const char *from, char *to, size_t count, int type, Communicator *communicator, void *stream) {
  return exchange((Collective){GATHER, type, SUM, 0}, from, to, count, communicator);
}

int ncclBroadcast(const char *from, char *to, size_t count, int type, int root, Communicator *communicator,
                  void *stream) {
  const char *sent = communicator->rank == root ? from : NULL;
  return exchange((Collective){BROADCAST, type, SUM, root}, sent, to, count, communicator);
}

int ncclGroupStart(void) { return SUCCESS; }

int ncclGroupEnd(void) { return SUCCESS; }

int ncclCommDestroy(Communicator *communicator) { return SUCCESS; }
