// The functions that Python calls through ctypes. None of them may throw.
#include "attention.h"
#include "operators.h"

using namespace host_cuda;

static at::Tensor tensor_at(c10::TensorImpl* impl) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

extern "C" {

void add_generator(c10::GeneratorImpl* impl) {
  generators.emplace_back(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(impl));
}

void install(void (*hear_of_wait)(const char*, bool)) {
  on_wait = hear_of_wait;
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  (new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__))
      ->impl("_fused_sdp_choice", choose_attention);
  register_operators();
}

int get_device() { return current_device; }
void set_device(int device) { current_device = device; }
void set_stream(int device, int64_t id) { current_streams[device] = id; }
void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }
int get_sync_debug_mode() { return sync_debug_mode; }
void set_compute_capability(int capability) { compute_capability = capability; }

// For kernels that are written in Python.
void use_memory(char* start, int64_t size, bool writes, const char* kernel) {
  access({start, start + size}, launch_on(current_stream(current_device)), writes, kernel);
}

const char* next_fault() {
  static thread_local std::string fault;
  return (fault = take_fault()).c_str();
}

bool attention_kernel_takes(bool flash, c10::TensorImpl* query, c10::TensorImpl* key, c10::TensorImpl* value,
                            c10::TensorImpl* mask, double dropout, bool causal, bool grouped) {
  auto given = mask ? std::optional(tensor_at(mask)) : std::nullopt;
  sdp::sdp_params call{tensor_at(query), tensor_at(key), tensor_at(value), given, dropout, causal, grouped};
  return flash ? flash_takes(call) : efficient_takes(call);
}
}
