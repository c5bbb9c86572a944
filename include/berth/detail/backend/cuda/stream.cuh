// Streams and events, each tied to its GPU.
#pragma once

#include <berth/detail/backend/cuda/guard.cuh>
#include <berth/detail/backend/device.hpp>

#include <chrono>
#include <mutex>

namespace berth::detail {

/// A non-owning reference to a stream.
struct stream_ref {
  const cuda_gpu* gpu;
  cudaStream_t handle;

  void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) const {
    gpu->call("cudaMemcpyAsync", [&] { return cudaMemcpyAsync(to, from, bytes, kind, handle); });
  }

  void synchronize() const {
    gpu->call("cudaStreamSynchronize", [&] { return cudaStreamSynchronize(handle); });
  }
};

/// A CUDA event. It can be recorded again; a wait refers to the record before it was queued.
class marker {
 public:
  explicit marker(const cuda_gpu& gpu, bool timed = false) : gpu_(&gpu) {
    cudaEvent_t handle = nullptr;
    gpu.call("cudaEventCreate", [&] {
      return cudaEventCreateWithFlags(&handle, timed ? cudaEventDefault : cudaEventDisableTiming);
    });
    event_ = {handle, {gpu.index()}};
  }

  /// `stream` is on this marker's GPU.
  void place(stream_ref stream) {
    gpu_->call("cudaEventRecord", [&] { return cudaEventRecord(event_.get(), stream.handle); });
  }

  /// Makes `stream`, on any GPU, wait for this event.
  void hold(stream_ref stream) const {
    stream.gpu->call("cudaStreamWaitEvent",
                     [&] { return cudaStreamWaitEvent(stream.handle, event_.get(), 0); });
  }

  bool passed() const {
    const cudaError_t status = gpu_->attempt([&] { return cudaEventQuery(event_.get()); });
    if (status != cudaErrorNotReady) gpu_->check("cudaEventQuery", status);
    return status == cudaSuccess;
  }

  void wait() const {
    gpu_->call("cudaEventSynchronize", [&] { return cudaEventSynchronize(event_.get()); });
  }

  /// Both events must be timed and complete.
  double seconds_after(const marker& other) const {
    float milliseconds = 0;
    gpu_->call("cudaEventElapsedTime", [&] {
      return cudaEventElapsedTime(&milliseconds, other.event_.get(), event_.get());
    });
    return static_cast<double>(milliseconds) / 1000;
  }

 private:
  const cuda_gpu* gpu_;
  owned_event event_;
};

/// Makes `later` wait for the work now in `earlier`.
inline void order_streams(stream_ref earlier, stream_ref later) {
  marker point(*earlier.gpu);
  point.place(earlier);
  point.hold(later);
}

/// Maps a GPU's timed markers onto the host's steady clock.
class gpu_clock {
 public:
  explicit gpu_clock(const cuda_gpu& gpu) : gpu_(&gpu) {}

  double seconds_at(const marker& point) {
    const std::scoped_lock lock(mutex_);
    // CUDA gives intervals as floats, which resolve a microsecond for about ten seconds.
    if (!anchor_ || steady_seconds() - anchor_seconds_ > 10) {
      const owned_stream idle = make_stream(*gpu_);
      marker fresh(*gpu_, true);
      fresh.place({gpu_, idle.get()});
      fresh.wait();
      anchor_seconds_ = steady_seconds();
      anchor_ = std::move(fresh);
    }
    return anchor_seconds_ + point.seconds_after(*anchor_);
  }

 private:
  const cuda_gpu* gpu_;
  std::mutex mutex_;
  std::optional<marker> anchor_;
  double anchor_seconds_ = 0;
};

class cuda_event final : public event_state {
 public:
  cuda_event(const void* queue, stream_ref stream, bool timed, gpu_clock& clock)
      : event_state(queue), point_(*stream.gpu, timed), clock_(&clock) {
    point_.place(stream);
  }

  static const marker& point_of(const event& any) {
    return static_cast<const cuda_event&>(*any).point_;
  }

  void wait() const override { point_.wait(); }

  double seconds() const override {
    wait();
    return clock_->seconds_at(point_);
  }

 private:
  marker point_;
  gpu_clock* clock_;
};

}  // namespace berth::detail
