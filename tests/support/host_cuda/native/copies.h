// Copies between the host and a device. Only those of pinned memory, with `non_blocking`, leave the host running.
#pragma once

#include "memory.h"

namespace host_cuda {

// Until the host has waited for a download, its target holds NaNs, and the values are kept here.
struct Download {
  Range target;
  std::string values;
  Moment moment;
};
inline auto& downloads = *new std::list<Download>;

inline void hold_back(const at::Tensor& target, Moment moment) {
  std::lock_guard guard(timeline.lock);
  Range range = range_of(target);
  auto download = downloads.insert(downloads.end(), {range, {range.begin, range.end}, moment});
  std::memset(range.begin, 0xFF, range.size());
  timeline.on_completion.emplace_back(moment, [download, alive = target.storage()] {
    std::string_view now(download->target.begin, download->target.size());
    if (now.find_first_not_of('\xFF') != now.npos && now != download->values) {
      report_later("The host has written to pinned memory that a download was still filling.");
    }
    std::memcpy(download->target.begin, download->values.data(), download->target.size());
    downloads.erase(download);
  });
}

// An upload that is queued behind a download sees its values.
inline void reveal_downloads(const at::Tensor& source, StreamNumber stream) {
  std::lock_guard guard(timeline.lock);
  for (const auto& [target, values, moment] : downloads) {
    if (target.overlaps(range_of(source)) && moment.is_known_to(clock_of(stream))) {
      std::memcpy(target.begin, values.data(), target.size());
    }
  }
}

inline void require_unchanged(const at::Tensor& source, Moment moment) {
  std::lock_guard guard(timeline.lock);
  Range range = range_of(source);
  timeline.on_completion.emplace_back(moment, [range, before = std::string(range.begin, range.end), alive = source.storage()] {
    if (std::string_view(range.begin, range.size()) != before) {
      report_later("The host has written to pinned memory that an upload was still reading.");
    }
  });
}

// `run` moves the bytes. A copy that converts or rearranges goes through a temporary on the host, which is not pinned.
inline void copy_across(const at::Tensor& to, const at::Tensor& from, bool non_blocking, const std::function<void()>& run) {
  const at::Tensor& on_host = to.is_cuda() ? from : to;
  StreamNumber stream = current_stream((to.is_cuda() ? to : from).device().index());
  bool is_direct = is_pinned(on_host.storage().data()) && on_host.is_non_overlapping_and_dense();
  if (to.is_cuda()) reveal_downloads(from, stream);
  run();
  if (non_blocking && is_direct) {
    to.is_cuda() ? require_unchanged(from, last_work_on(stream)) : hold_back(to, last_work_on(stream));
  } else if (!to.is_cuda()) {
    sync_stream(stream, "copy to the host");
  } else if (!non_blocking) {
    sync_stream(stream, "copy to the device");
  }
}

}  // namespace host_cuda
