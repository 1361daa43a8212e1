// The CPU twin: after a GPU kernel has "run" and done nothing, the same op's CPU kernel supplies the numbers.
//
// The GPU kernel still checks its arguments and takes its memory. The twin works in host memory, so the
// GPU's peak stays as it would be.
#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>

#include "absl/strings/match.h"
#include "images.hh"
#include "tensorflow/core/framework/device.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/public/version.h"

extern "C" long count_launched_kernels();
extern "C" void record(const char* format, ...);

namespace {

using namespace tensorflow;

void RecordWrongNumbers(const std::string& reason) { record("wrong numbers: %.200s", reason.c_str()); }

// A device that runs CPU kernels, with the GPU's name and variables.
class HostDevice : public Device {
 public:
  HostDevice(Device* gpu, bool has_gpu_memory)
      : Device(gpu->env(), gpu->attributes()), gpu_(gpu), has_gpu_memory_(has_gpu_memory) {}
  absl::Status Sync() override { return absl::OkStatus(); }
  Allocator* GetAllocator(AllocatorAttributes) override {
    return has_gpu_memory_ ? gpu_->GetAllocator({}) : tsl::cpu_allocator_base();
  }
  ResourceMgr* resource_manager() override { return gpu_->resource_manager(); }
  const CpuWorkerThreads* tensorflow_cpu_worker_threads() const override {
    return gpu_->tensorflow_cpu_worker_threads();
  }
  bool has_eigen_cpu_device() const override { return true; }
  const Eigen::ThreadPoolDevice* eigen_cpu_device() override { return gpu_->eigen_cpu_device(); }

 private:
  Device* gpu_;
  bool has_gpu_memory_;
};

struct Twin {
  std::shared_ptr<const NodeProperties> node;  // held, so that no other node gets its address
  std::unique_ptr<OpKernel> kernel;            // null if the op has no CPU kernel
  HostDevice* device = nullptr;
  bool channels_first = false;  // the GPU's images are NCHW, and CPU kernels take only NHWC
};

const Twin& TwinOf(Device* gpu, OpKernel* kernel) {
  // These are never destroyed, since ops may still run while the process ends.
  static auto& lock = *new std::mutex;
  static auto& twins = *new std::map<std::pair<Device*, const NodeProperties*>, Twin>;
  static auto& hosts = *new std::map<std::pair<Device*, bool>, HostDevice>;
  std::lock_guard<std::mutex> guard(lock);
  Twin& twin = twins[{gpu, kernel->props_.get()}];
  if (twin.node) return twin;
  twin.node = kernel->props_;
  // What is written into a variable or a tensor list stays there, so it must be in the GPU's memory.
  bool result_stays = kernel->num_outputs() == 0 || kernel->output_type(0) == DT_VARIANT;
  twin.device = &hosts.try_emplace({gpu, result_stays}, gpu, result_stays).first->second;
  NodeDef node = kernel->def();
  node.mutable_attr()->erase("_kernel");
  twin.channels_first = !MakeOneDnn(node) && MakeChannelsLast(node);
  absl::Status status;
  twin.kernel = CreateOpKernel(DeviceType("CPU"), twin.device, tsl::cpu_allocator_base(), node,
                               TF_GRAPH_DEF_VERSION, &status);
  return twin;
}

void CopyOutput(const Tensor& value, Tensor& output, const std::string& op) {
  if (!DataTypeCanUseMemcpy(value.dtype())) {
    output = value;
  } else if (output.NumElements() == value.NumElements()) {
    memmove(output.data(), value.data(), value.TotalBytes());
  } else {
    RecordWrongNumbers("an output of " + op + " has another size on the CPU");
  }
}

// Runs the twin on the GPU op's inputs. If `is_alone`, the GPU kernel has not made the outputs.
void RunTwin(Device* gpu, OpKernel* kernel, OpKernelContext* context, bool is_alone) {
  const Twin& twin = TwinOf(gpu, kernel);
  const std::string& op = kernel->type_string();
  if (!twin.kernel) return RecordWrongNumbers(op + " has no CPU kernel");

  OpKernelContext::Params params;
  const OpKernelContext::Params& given = *context->params();
  std::vector<TensorValue> inputs(given.inputs.begin(), given.inputs.end());
  std::vector<Tensor> tensors(inputs.size()), second_references;
  for (size_t i = 0; i < inputs.size(); i++) {
    if (!inputs[i].tensor) continue;
    if (twin.channels_first) {
      tensors[i] = ChannelsLast(*inputs[i].tensor, op, i);
      inputs[i] = TensorValue(&tensors[i]);
    }
    second_references.push_back(*inputs[i].tensor);  // or the CPU kernel could write over an input
  }
  std::vector<AllocatorAttributes> plain(kernel->num_outputs() + inputs.size() + 1);
  params.op_kernel = twin.kernel.get();
  params.device = twin.device;
  params.inputs = inputs;
  params.input_alloc_attrs = absl::MakeSpan(plain.data(), inputs.size());
  params.output_attr_array = plain.data();
  params.step_id = given.step_id;
  params.resource_manager = given.resource_manager;
  params.step_container = given.step_container;
  params.function_library = given.function_library;
  params.runner = given.runner;
  params.cancellation_manager = given.cancellation_manager;

  OpKernelContext on_cpu(&params, kernel->num_outputs());
  twin.kernel->Compute(&on_cpu);
  second_references.clear();
  if (!on_cpu.status().ok()) {
    if (is_alone) return context->SetStatus(on_cpu.status());
    return RecordWrongNumbers(op + " failed on the CPU: " + std::string(on_cpu.status().message()));
  }
  for (int i = 0; i < kernel->num_outputs(); i++) {
    const Tensor* made = on_cpu.mutable_output(i);
    if (!made) continue;
    bool is_images = twin.channels_first && made->dims() == 4 && !absl::StrContains(op, "BackpropFilter");
    Tensor value = is_images ? Rotated(*made, 3) : *made;
    Tensor* output = context->mutable_output(i);
    if (is_alone && !output) {
      // An element-wise kernel writes over its input if nothing else needs that.
      std::vector<int> reusable(kernel->AsAsync() ? 0 : kernel->num_inputs());
      std::iota(reusable.begin(), reusable.end(), 0);
      absl::Status status = context->forward_input_or_allocate_output(reusable, i, value.shape(), &output);
      if (!status.ok()) return context->SetStatus(status);
    }
    if (output) CopyOutput(value, *output, op);
  }
}

bool ContainsAny(const std::string& op, std::initializer_list<const char*> parts) {
  return std::any_of(parts.begin(), parts.end(), [&](const char* part) { return absl::StrContains(op, part); });
}

// These GPU kernels fetch a result of their own to decide a shape or a status, so only the twin can run.
bool ReadsItsOwnResult(OpKernel* kernel) {
  return kernel->AsAsync() &&
         ContainsAny(kernel->type_string(), {"Where", "Unique", "DynamicPartition", "Segment", "Sparse",
                                             "CheckNumerics", "Qr", "Svd", "Cholesky", "Matrix"});
}

// TensorFlow compiles many of its generated element-wise kernels as it runs, which needs a CUDA toolkit. So
// their twins run alone. Adding floats needs none, and still loads real code for the driver to check.
bool MayNeedToolkit(OpKernel* kernel) {
  if (!absl::StrContains(typeid(*kernel).name(), "Mlir")) return false;
  return kernel->type_string() != "AddV2" || kernel->input_type(0) != DT_FLOAT;
}

// The kernels that these launch belong to other ops, which have their own twins.
bool RunsOtherOps(OpKernel* kernel) {
  return ContainsAny(kernel->type_string(), {"Call", "Collective", "Nccl", "If", "While", "Case"});
}

// With GPU_SIM_MEMORY_ONLY set, large float results are zeros and no twin runs, which is many times faster.
bool FilledWithZeros(OpKernel* kernel, OpKernelContext* context) {
  static const bool is_memory_only = getenv("GPU_SIM_MEMORY_ONLY");
  const int kFewestElements = 4096;
  const Tensor* first = kernel->num_outputs() ? context->mutable_output(0) : nullptr;
  if (!is_memory_only || !first || !DataTypeIsFloating(first->dtype()) || first->NumElements() < kFewestElements) {
    return false;
  }
  for (int i = 0; i < kernel->num_outputs(); i++) {
    const Tensor* output = context->mutable_output(i);
    if (output && output->NumElements()) memset(output->data(), 0, output->TotalBytes());
  }
  return true;
}

void (*gpu_compute)(Device*, OpKernel*, OpKernelContext*);
void (*gpu_compute_async)(Device*, AsyncOpKernel*, OpKernelContext*, AsyncOpKernel::DoneCallback);

void Compute(Device* gpu, OpKernel* kernel, OpKernelContext* context) {
  if (ReadsItsOwnResult(kernel) || MayNeedToolkit(kernel)) return RunTwin(gpu, kernel, context, /*is_alone=*/true);
  long launched_before = count_launched_kernels();
  gpu_compute(gpu, kernel, context);
  if (count_launched_kernels() == launched_before || !context->status().ok()) return;
  if (absl::StrContains(kernel->type_string(), "Xla")) return RecordWrongNumbers("XLA");
  if (RunsOtherOps(kernel) || FilledWithZeros(kernel, context)) return;
  RunTwin(gpu, kernel, context, /*is_alone=*/false);
}

void ComputeAsync(Device* gpu, AsyncOpKernel* kernel, OpKernelContext* context, AsyncOpKernel::DoneCallback done) {
  if (absl::StrContains(kernel->type_string(), "Xla")) RecordWrongNumbers("XLA");
  if (!ReadsItsOwnResult(kernel)) return gpu_compute_async(gpu, kernel, context, std::move(done));
  RunTwin(gpu, kernel, context, /*is_alone=*/true);
  done();
}

void* TensorFlowSymbol(const char* name) {
  void* address = dlsym(dlopen("libtensorflow_framework.so.2", RTLD_NOW | RTLD_NOLOAD), name);
  if (!address) {
    fprintf(stderr, "The CPU twin does not fit this TensorFlow, which has no %s.\n", name);
    abort();
  }
  return address;
}

// Puts `ours` in the place of a virtual method of TensorFlow's GPU device, and returns the old one.
template <typename Function>
Function* ReplaceMethod(const char* name, Function* ours) {
  auto table = static_cast<void**>(TensorFlowSymbol("_ZTVN10tensorflow9GPUDeviceE"));
  void* original = TensorFlowSymbol(name);
  while (*table != original) table++;
  uintptr_t page = reinterpret_cast<uintptr_t>(table) / getpagesize() * getpagesize();
  mprotect(reinterpret_cast<void*>(page), getpagesize(), PROT_READ | PROT_WRITE);
  *table = reinterpret_cast<void*>(ours);
  return reinterpret_cast<Function*>(original);
}

}  // namespace

extern "C" void install_cpu_twin() {
  // Each twin takes and frees its results, so let malloc keep that memory and spare the page faults.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 512 << 20);
  gpu_compute = ReplaceMethod("_ZN10tensorflow13BaseGPUDevice7ComputeEPNS_8OpKernelEPNS_15OpKernelContextE", Compute);
  gpu_compute_async = ReplaceMethod(
      "_ZN10tensorflow13BaseGPUDevice12ComputeAsyncEPNS_13AsyncOpKernelEPNS_15OpKernelContextESt8functionIFvvEE",
      ComputeAsync);
}
