// The node's folder: the description that node.py wrote, and the record of what happened.
#include "sim.h"

#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void node_path(char *path, size_t size, const char *name) {
  const char *folder = getenv("GPU_SIM_NODE");
  snprintf(path, size, "%s/%s", folder ? folder : "GPU_SIM_NODE is not set", name);
}

static bool read_line(Node *node, const char *line) {
  Gpu gpu;
  Process process;
  if (sscanf(line, "gpu %95s %d %d %d %d %d %d %d %d %d %zu %zu %95[^\n]", gpu.uuid, &gpu.board, &gpu.kind,
             &gpu.mode, &gpu.link, &gpu.major, &gpu.minor, &gpu.multiprocessors, &gpu.load,
             &gpu.shows_memory, &gpu.total, &gpu.used, gpu.name) == 13 &&
      node->gpu_count < MAX_GPUS) {
    node->gpus[node->gpu_count++] = gpu;
    return true;
  }
  if (sscanf(line, "process %d %u %zu", &process.gpu, &process.pid, &process.bytes) == 3 &&
      node->process_count < MAX_PROCESSES) {
    node->processes[node->process_count++] = process;
    return true;
  }
  return sscanf(line, "driver %95s %d %d %d", node->driver, &node->cuda, &node->cudnn, &node->nvml_error) == 4;
}

void read_node(Node *node) {
  char path[PATH_MAX], line[512];
  node_path(path, sizeof path, "node.txt");
  FILE *file = fopen(path, "r");
  if (!file) {
    perror(path);
    abort();
  }
  memset(node, 0, sizeof *node);
  while (fgets(line, sizeof line, file)) {
    if (!read_line(node, line)) {
      fprintf(stderr, "%s: cannot read, or one line too many: %s", path, line);
      abort();
    }
  }
  fclose(file);
}

static Node first_reading;

static void read_first(void) { read_node(&first_reading); }

// CUDA keeps what it first saw. NVML reads the node again each time that it starts.
const Node *node_at_start(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_first);
  return &first_reading;
}

// Adds a line to this process's file of events. Standard error stays clean, as it is with a real driver.
void record(const char *format, ...) {
  char name[TEXT_SIZE], path[PATH_MAX];
  snprintf(name, sizeof name, "events-%d.txt", getpid());
  node_path(path, sizeof path, name);
  FILE *file = fopen(path, "a");
  if (!file) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(file, format, arguments);
  va_end(arguments);
  fputc('\n', file);
  fclose(file);
}
