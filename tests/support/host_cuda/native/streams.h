// Which work is known to come before which. Every kernel runs at once, so a race would never show in the values.
// Instead each stream, and the host, has a vector clock: how far it knows every stream to have come.
#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <string>

namespace host_cuda {

constexpr int kDevices = 8;

// Streams are numbered across devices. A device's default stream has the device's own number.
using StreamNumber = int64_t;
using Clock = std::map<StreamNumber, int64_t>;

// One kernel or copy, by its place in its stream.
struct Moment {
  StreamNumber stream;
  int64_t tick;

  bool is_known_to(const Clock& clock) const {
    auto known = clock.find(stream);
    return tick <= (known == clock.end() ? 0 : known->second);
  }
};

// All shared state is leaked, since tensors may outlive static objects. `lock` guards it, and is never held in Python.
struct Timeline {
  std::recursive_mutex lock;
  std::map<StreamNumber, Clock> streams;
  Clock host;
  std::list<std::pair<Moment, std::function<void()>>> on_completion;  // runs once the host knows that moment
  std::string fault;  // found where nothing may throw, and raised by the next kernel
};
inline Timeline& timeline = *new Timeline;

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[kDevices] = {};

inline StreamNumber number_of(c10::DeviceIndex device, c10::StreamId id) { return id * kDevices + device; }
inline StreamNumber number_of(const c10::Stream& stream) { return number_of(stream.device_index(), stream.id()); }
inline StreamNumber current_stream(c10::DeviceIndex device) { return number_of(device, current_streams[device]); }

inline std::string name_of(StreamNumber stream) {
  return stream < kDevices ? "the default stream" : "stream " + std::to_string(stream / kDevices);
}

inline void merge(Clock& into, const Clock& other) {
  for (auto [stream, tick] : other) into[stream] = std::max(into[stream], tick);
}

// What is queued from now on comes after all that the host has waited for.
inline Clock& clock_of(StreamNumber stream) {
  merge(timeline.streams[stream], timeline.host);
  return timeline.streams[stream];
}

inline Moment launch_on(StreamNumber stream) {
  std::lock_guard guard(timeline.lock);
  return {stream, ++clock_of(stream)[stream]};
}

inline void report_later(const std::string& fault) {
  std::lock_guard guard(timeline.lock);
  if (timeline.fault.empty()) timeline.fault = fault;
}

inline std::string take_fault() {
  std::lock_guard guard(timeline.lock);
  return std::exchange(timeline.fault, "");
}

inline void raise_fault() {
  auto fault = take_fault();
  TORCH_CHECK(fault.empty(), "CUDA fault: ", fault);
}

inline void host_learns(const Clock& clock) {
  decltype(timeline.on_completion) done;  // these hold tensors, which must be dropped outside the lock
  std::lock_guard guard(timeline.lock);
  merge(timeline.host, clock);
  for (auto next = timeline.on_completion.begin(); next != timeline.on_completion.end();) {
    auto each = next++;
    if (each->first.is_known_to(timeline.host)) done.splice(done.end(), timeline.on_completion, each);
  }
  for (auto& [moment, action] : done) action();
}

inline Clock end_of(StreamNumber stream) {
  std::lock_guard guard(timeline.lock);
  return clock_of(stream);
}

inline Moment last_work_on(StreamNumber stream) { return {stream, end_of(stream)[stream]}; }

// Python hears of each wait of the host. One that `drains` the default stream leaves the GPU idle afterwards.
inline void (*on_wait)(const char* cause, bool drains) = [](const char*, bool) {};
inline int sync_debug_mode = 0;

inline void sync_stream(StreamNumber stream, const std::string& cause) {
  TORCH_CHECK(sync_debug_mode < 2, "called a synchronizing CUDA operation: ", cause);
  on_wait(cause.c_str(), last_work_on(stream % kDevices).is_known_to(end_of(stream)));
  host_learns(end_of(stream));
  raise_fault();
}

inline void sync_device() {
  TORCH_CHECK(sync_debug_mode < 2, "called a synchronizing CUDA operation: synchronize");
  on_wait("synchronize", true);
  Clock everything;
  {
    std::lock_guard guard(timeline.lock);
    for (auto& [stream, clock] : timeline.streams) merge(everything, clock);
  }
  host_learns(everything);
  raise_fault();
}

inline void sync_event(const Clock& event) {
  bool is_done = true;
  {
    std::lock_guard guard(timeline.lock);
    for (auto [stream, tick] : event) is_done &= Moment{stream, tick}.is_known_to(timeline.host);
  }
  if (!is_done) on_wait("event", last_work_on(current_device).is_known_to(event));
  host_learns(event);
}

}  // namespace host_cuda
