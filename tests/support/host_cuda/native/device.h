// What torch asks of a CUDA build: devices, streams, events and generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "memory.h"

namespace host_cuda {

inline c10::DeviceIndex index_of(c10::Device device) { return device.has_index() ? device.index() : current_device; }

// Python makes them, so that it can hand out the same objects.
inline auto& generators = *new std::vector<at::Generator>;

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index_of(device); }
  Device exchangeDevice(Device device) const override {
    return {c10::kCUDA, std::exchange(current_device, index_of(device))};
  }

  static Stream stream(Device device, c10::StreamId id) { return Stream(Stream::UNSAFE, {c10::kCUDA, index_of(device)}, id); }
  Stream getStream(Device device) const override { return stream(device, current_streams[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> count;
    return stream(device, ++count);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  void synchronizeStream(const Stream& stream) const override { sync_stream(number_of(stream), "synchronize"); }
  void synchronizeDevice(const c10::DeviceIndex) const override { sync_device(); }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const Stream& stream) const override {
    device_allocator.recordStream(memory, stream);
  }

  void record(void** event, const Stream& stream, const c10::DeviceIndex, const c10::EventFlag) const override {
    delete static_cast<Event*>(*event);
    *event = new Event{end_of(number_of(stream)), std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const Stream& stream) const override {
    std::lock_guard guard(timeline.lock);
    if (event) merge(clock_of(number_of(stream)), static_cast<Event*>(event)->clock);
  }
  void synchronizeEvent(void* event) const override {
    if (event) sync_event(static_cast<Event*>(event)->clock);
  }
  double elapsedTime(void* first, void* second, const c10::DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(second)->time - static_cast<Event*>(first)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  // All work is done by the time that anyone asks.
  bool queryStream(const Stream& stream) const override { return host_learns(end_of(number_of(stream))), true; }
  bool queryEvent(void* event) const override { return host_learns(event ? static_cast<Event*>(event)->clock : Clock()), true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  int getNumGPUs() const override { return kDevices; }
  c10::DeviceIndex current_device() const override { return host_cuda::current_device; }
  c10::DeviceIndex getCurrentDevice() const override { return host_cuda::current_device; }
  void deviceSynchronize(c10::DeviceIndex) const override { sync_device(); }
  bool isPinnedPtr(const void* start) const override { return is_pinned(start); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return generators[device < 0 ? host_cuda::current_device : device];
  }
};

}  // namespace host_cuda

namespace at {
using CUDAHooks = host_cuda::Hooks;  // torch looks them up by this name
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at
