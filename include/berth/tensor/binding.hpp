// Binding tags to devices, and each device's stream, memory and threads.
#pragma once

#include <berth/base/launcher.hpp>
#include <berth/tensor/detail/tags.hpp>

#include <functional>
#include <string_view>
#include <utility>
#include <vector>

namespace berth {

/// The number of GPUs that this process can see: 0 without a driver or without CUDA in the
/// program.
BERTH_LAZY int gpu_count();

/// Reads a list such as "cuda:0,cuda:1". "auto" is this rank's share of the GPUs, up to 8, or else
/// one CPU device. Under a launcher, `cuda:N` is the rank's own N-th GPU.
BERTH_LAZY std::vector<device_id> parse_devices(std::string_view list);

/// Binds `gpu<0>`, `gpu<1>`, ... to the list's GPUs in order, and `cpu<N>` likewise. Throws if a
/// device is not there, or if a tag is already in use as another device.
BERTH_LAZY void bind_devices(std::string_view list);

/// Turns a run-time list into types: binds it, and returns `visitor(gpu<0>{}, gpu<1>{}, ...)` or
/// `visitor(cpu<0>{}, ...)`. The list has 1 to `Most` devices of one kind.
template <int Most = 8, class Visitor>
decltype(auto) with_devices(std::string_view list, Visitor visitor) {
  const auto devices = detail::bind_one_kind(list, Most);
  if (devices[0].kind == device_kind::gpu)
    return detail::visit_tags<gpu, Most, 0>(devices.size(), visitor);
  return detail::visit_tags<cpu, Most, 0>(devices.size(), visitor);
}

/// The tag and what it is bound to, such as "gpu<0> (cuda:1)". Opens the device, which fixes the
/// binding.
template <Device D>
std::string device_name() {
  return detail::device_for<D>().name();
}

/// Waits for all work queued on `D`, and throws any asynchronous error from it.
template <Device D>
void synchronize() {
  detail::device_for<D>().synchronize();
}

/// Bytes held by `D`'s tensors, as the host has queued them. Does not wait.
template <Device D>
memory_stats memory_usage() {
  return detail::device_for<D>().memory();
}

/// Sets the peak to what is in use now.
template <Device D>
void reset_peak_memory() {
  detail::device_for<D>().reset_peak();
}

/// From now on, a tensor that would take `D` above `bytes` throws `out_of_memory`.
template <Device D>
void set_memory_limit(std::size_t bytes) {
  detail::device_for<D>().set_limit(bytes);
}

template <class D>
concept Cpu = Device<D> && D::kind == device_kind::cpu;

template <class D>
concept Gpu = Device<D> && D::kind == device_kind::gpu;

/// Sets how many threads `D` computes on. 0 restores the default, an even share of the cores.
template <Cpu D>
void set_threads(int threads) {
  detail::require(threads >= 0, "set_threads: ", threads, " is negative");
  set_cpu_threads(detail::device_for<D>(), threads);
}

/// Queues the caller's own work on a CPU device. What it throws surfaces at the next
/// synchronization. `work` runs later, and must not call berth. For work on tensors, see
/// tensor/enqueue.hpp.
template <Cpu D>
void enqueue(std::function<void()> work) {
  enqueue_on_cpu(detail::device_for<D>(), std::move(work));
}

/// Calls `launch(stream)` now, with `D`'s GPU current, for the caller's own kernels.
template <Gpu D, std::invocable<CUstream_st*> Launch>
void enqueue(Launch launch) {
  auto& cuda = detail::gpu_of<D>();
  cuda.with_gpu([&] { launch(cuda.stream(detail::stream_kind::compute)); });
  detail::lineage::current().launched();
}

/// 10 * major + minor: 75 for a T4, 90 for an H100.
template <Gpu D>
int compute_capability() {
  return detail::gpu_of<D>().capability();
}

/// The `cudaStream_t` on which `D` computes.
template <Gpu D>
CUstream_st* stream_of() {
  return detail::gpu_of<D>().stream(detail::stream_kind::compute);
}

/// Makes `D` compute on the caller's `cudaStream_t`, after the work queued so far. Call it with no
/// argument to go back to berth's own stream, before the caller's is destroyed.
template <Gpu D>
void use_stream(std::optional<CUstream_st*> stream = std::nullopt) {
  detail::gpu_of<D>().use_stream(stream);
}

namespace detail {

BERTH_LAZY void set_cpu_threads(device& place, int threads);

BERTH_LAZY void enqueue_on_cpu(device& place, std::function<void()> work);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/tensor/detail/binding.inl>
#endif
