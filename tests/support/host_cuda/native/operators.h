// Runs an operator for CUDA tensors by its CPU kernel, on CPU tensors that share their memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "copies.h"
#include "device.h"

namespace host_cuda {

using at::Tensor;
using Names = std::set<std::string>;

// These only make views, or allocate through the storage's own allocator, so the CPU's kernel serves as it is.
inline const Names kAnyDevice = {"aten::as_strided", "aten::view", "aten::_reshape_alias", "aten::unfold",
    "aten::view_as_real", "aten::view_as_complex", "aten::set_", "aten::resize_", "aten::is_set_to"};
// These have one kernel for all devices, which looks at the device itself.
inline const Names kAskForDevice = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};
// CUDA's kernels read a result back, to return it or to size another.
inline const Names kSynchronizing = {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal",
    "aten::bincount", "aten::_unique", "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive"};
inline const Names kIndexing = {"aten::index", "aten::_index_put_impl_"};
inline const Names kUninitialized = {"aten::empty", "aten::empty_strided"};

inline void run_cpu_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

inline Tensor tensor_like(const Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  auto x = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  x.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  x._set_conj(like.is_conj());
  x._set_neg(like.is_neg());
  return x;
}

inline c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(convert(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList converted(value.toList().elementType());
  for (const auto& item : value.toListRef()) converted.push_back(map_tensors(item, convert));
  return converted;
}

// CPU kernels draw from the CPU's generator, so it trades states with the device's for a while.
inline void swap_generators(c10::DeviceIndex device) {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  auto *a = host.get<at::CPUGeneratorImpl>(), *b = generators[device].get<at::CPUGeneratorImpl>();
  auto engine = a->engine();
  a->set_engine(b->engine());
  b->set_engine(engine);
  a->set_next_float_normal_sample({});
  a->set_next_double_normal_sample({});
}

// One call of an operator.
class Launch {
 public:
  Launch(const c10::OperatorHandle& op, c10::Stack& stack)
      : op_(op), name_(op.schema().name()), stack_(stack), first_(stack.size() - op.schema().arguments().size()) {}

  void run() {
    raise_fault();
    if (name_ == "aten::copy_") {
      Tensor to = stack_[first_].toTensor(), from = stack_[first_ + 1].toTensor();
      TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
      if (to.is_cuda() != from.is_cuda() && to.numel() && !to.is_meta()) {
        return copy_across(to, from, stack_[first_ + 2].toBool(), [&] { run_on_host(); });
      }
    }
    bool sizes_itself = name_ == "aten::repeat_interleave" && stack_[first_ + 1].isNone();
    if (sizes_itself || kSynchronizing.count(name_)) syncs_ = name_;
    run_on_host();
    if (!syncs_.empty()) sync_stream(current_stream(device()), syncs_);
  }

 private:
  struct Operand {
    Tensor on_device, on_host;
    bool is_written;
  };

  c10::DeviceIndex device() const { return device_.value_or(current_device); }

  void run_on_host() {
    bool draws = op_.hasTag(at::Tag::nondeterministic_seeded);
    size_t position = first_;
    for (const auto& argument : op_.schema().arguments()) {
      auto& value = stack_[position++];
      if (value.isDevice() && value.toDevice().is_cuda()) {
        device_ = index_of(value.toDevice());
        value = c10::Device(c10::kCPU);
      }
      draws &= !value.isGenerator();
      value = map_tensors(value, [&](const Tensor& x) { return x.is_cuda() ? to_host(x, argument) : admit(x, argument); });
    }
    {
      c10::impl::ExcludeDispatchKeyGuard plainly(
          c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
      if (draws) swap_generators(device());
      auto swap_back = c10::make_scope_exit([&] { if (draws) swap_generators(device()); });
      run_cpu_kernel(op_, &stack_);
    }
    follow_resizes();
    // An allocation alone is no kernel.
    moment_ = kUninitialized.count(name_) ? last_work_on(current_stream(device())) : launch_on(current_stream(device()));
    for (const auto& each : operands_) access(range_of(each.on_device), moment_, each.is_written, name_);
    for (position = first_; position < stack_.size(); ++position) {
      stack_[position] = map_tensors(stack_[position], [&](const Tensor& x) { return to_device(x); });
    }
    raise_fault();
  }

  static bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

  // A CUDA kernel takes a CPU tensor only as a number, as an index, or to copy it.
  Tensor admit(const Tensor& x, const c10::Argument& argument) {
    if (x.has_storage()) stay_on_host_.insert(x.storage().unsafeGetStorageImpl());
    if (kIndexing.count(name_) && argument.name() == "indices") {
      if (x.dim()) syncs_ = "index on the host";
      return x;
    }
    bool is_number = (!x.dim() && !is_written(argument)) || argument.name() == "scalars";
    TORCH_CHECK(is_number || name_ == "aten::copy_", "Expected all tensors to be on the same device, but ",
                argument.name(), " is on ", x.device(), " in ", name_);
    return x;
  }

  Tensor to_host(const Tensor& x, const c10::Argument& argument) {
    TORCH_CHECK(name_ == "aten::copy_" || !device_ || *device_ == x.device().index(),
                "Expected all tensors to be on the same device, but found cuda:", int(device()), " and ", x.device(), " in ", name_);
    device_ = x.device().index();
    if (kIndexing.count(name_) && argument.name() == "indices" && x.scalar_type() == at::kBool) syncs_ = "index by a mask";
    bool writes = is_written(argument) || name_.starts_with("c10d");  // whose schemas do not say so
    auto* storage = x.storage().unsafeGetStorageImpl();
    if (writes) storage->mutable_data();  // ends a copy on write
    for (auto& each : operands_) {
      if (each.on_device.is_same(x)) return each.is_written |= writes, each.on_host;
    }
    if (!aliases_.count(storage)) {
      auto drop = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
      c10::DataPtr memory(const_cast<void*>(storage->data()), new c10::Storage(x.storage()), drop, c10::kCPU);
      aliases_[storage] = c10::Storage({}, storage->nbytes(), std::move(memory), c10::GetCPUAllocator(), true);
      on_device_[aliases_[storage].unsafeGetStorageImpl()] = x.storage();
    }
    return operands_.emplace_back(x, tensor_like(x, aliases_[storage], c10::DispatchKey::CPU), writes).on_host;
  }

  c10::DataPtr take_memory(const c10::Storage& on_host) {
    auto memory = on_host.unsafeGetStorageImpl()->set_data_ptr(c10::DataPtr(nullptr, c10::kCPU));
    return adopt(std::move(memory), on_host.nbytes(), device());
  }

  // The kernel may have resized an out= argument.
  void follow_resizes() {
    for (auto& [storage, alias] : aliases_) {
      if (alias.data() == storage->data()) continue;
      storage->set_data_ptr_noswap(take_memory(alias));
      storage->set_nbytes(alias.nbytes());
    }
    for (auto& [x, alias, is_written] : operands_) {
      if (is_written && (x.sizes() != alias.sizes() || x.strides() != alias.strides())) {
        x.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
      }
    }
  }

  Tensor to_device(const Tensor& result) {
    for (const auto& each : operands_) {
      if (each.on_host.is_same(result)) return each.on_device;
    }
    if (!result.has_storage() || stay_on_host_.count(result.storage().unsafeGetStorageImpl())) return result;
    c10::Storage& storage = on_device_[result.storage().unsafeGetStorageImpl()];
    if (!storage) {
      size_t size = result.storage().nbytes();
      storage = c10::Storage({}, size, take_memory(result.storage()), &device_allocator, true);
      auto* start = static_cast<char*>(storage.mutable_data());
      if (!kUninitialized.count(name_)) access({start, start + size}, moment_, true, name_);
      else if (size && result.is_floating_point()) std::memset(start, 0xFF, size);  // NaN in every format
    }
    return tensor_like(result, storage, c10::DispatchKey::CUDA);
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  c10::Stack& stack_;
  size_t first_;  // of the arguments on the stack, and later of the results
  std::optional<c10::DeviceIndex> device_;
  Moment moment_{};
  std::string syncs_;  // why the host has to wait for this call, if it has to
  std::vector<Operand> operands_;
  std::map<c10::StorageImpl*, c10::Storage> aliases_, on_device_;  // by a device's storage, and by a host's
  std::set<c10::StorageImpl*> stay_on_host_;
};

inline void launch(const c10::OperatorHandle& op, c10::Stack* stack) { Launch(op, *stack).run(); }

inline void record_stream(Tensor& x, c10::Stream stream) { device_allocator.recordStream(x.storage().data_ptr(), stream); }

// Gives a CUDA kernel to every operator that has a CPU kernel, but for those that Python has defined.
inline void register_operators() {
  auto& dispatcher = c10::Dispatcher::singleton();
  std::map<std::string, torch::Library*> libraries;
  for (const char* space : {"aten", "c10d"}) {
    libraries[space] = new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, __LINE__);
  }
  libraries["aten"]->impl("record_stream", record_stream);
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    auto library = libraries.find(std::string(*name.getNamespace()));
    if (!op || library == libraries.end() || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || (kAskForDevice.count(name.name) && name.overload_name.empty())) {
      auto kernel = kAnyDevice.count(name.name) ? torch::CppFunction::makeFromBoxedFunction<run_cpu_kernel>()
                                                : torch::CppFunction::makeFromBoxedFunction<launch>();
      library->second->impl(c10::toString(name).c_str(), std::move(kernel));
    }
  }
}

}  // namespace host_cuda
