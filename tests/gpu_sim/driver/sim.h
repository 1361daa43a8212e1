// What the files of the simulated driver share.
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>

enum { MAX_GPUS = 32, MAX_PROCESSES = 32, TEXT_SIZE = 96, UNKNOWN = -1, FIRST_PCI_BUS = 0x10 };

// These enums have the order of their lists in node.py.
typedef enum { KIND_WHOLE, KIND_MIG_BOARD, KIND_MIG_INSTANCE, KIND_LOST } Kind;
typedef enum { MODE_DEFAULT, MODE_PROHIBITED, MODE_EXCLUSIVE } Mode;
typedef enum { LINK_DIRECT, LINK_VIA_HOST, LINK_CORRUPTS } Link;

// A board, or one MIG instance of a board.
typedef struct {
  char uuid[TEXT_SIZE];
  char name[TEXT_SIZE];
  int board;  // its number in PCI order; an instance has its board's number
  int kind, mode, link;
  int major, minor, multiprocessors;
  int load;          // percent, or UNKNOWN
  int shows_memory;  // whether NVML answers about memory
  size_t total, used;
} Gpu;

// Another process that holds memory on a GPU.
typedef struct {
  int gpu;
  unsigned pid;
  size_t bytes;
} Process;

typedef struct {
  char driver[TEXT_SIZE];
  int cuda, cudnn, nvml_error;
  int gpu_count, process_count;
  Gpu gpus[MAX_GPUS];
  Process processes[MAX_PROCESSES];
} Node;

// node.c
void read_node(Node *node);
const Node *node_at_start(void);
void node_path(char *path, size_t size, const char *name);
void record(const char *format, ...) __attribute__((format(printf, 1, 2)));

// devices.c
const Gpu *gpu_of(int device);
bool has_link(const Gpu *gpu);

// contexts.c
struct CUctx_st *context_of(int device);
int current_device(void);
int context_holder(const Gpu *gpu);

// kernels.c: how many kernels this thread has launched
extern __thread long launched_kernels;
