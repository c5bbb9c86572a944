// Streams and events, each tied to its card.
#pragma once

#include <berth/detail/backend/cuda/guard.cuh>
#include <berth/detail/backend/device.hpp>

#include <chrono>
#include <mutex>

namespace berth::detail {

/// A stream that somebody else owns.
struct stream_ref {
  const cuda_gpu* card;
  cudaStream_t handle;

  void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) const {
    card->call("cudaMemcpyAsync", [&] { return cudaMemcpyAsync(to, from, bytes, kind, handle); });
  }

  void synchronize() const {
    card->call("cudaStreamSynchronize", [&] { return cudaStreamSynchronize(handle); });
  }
};

/// A point in a stream. It can be moved on; a wait is for where it was when the wait was queued.
class marker {
 public:
  explicit marker(const cuda_gpu& card, bool timed = false) : card_(&card) {
    cudaEvent_t handle = nullptr;
    card.call("cudaEventCreate", [&] {
      return cudaEventCreateWithFlags(&handle, timed ? cudaEventDefault : cudaEventDisableTiming);
    });
    event_ = {handle, {card.index()}};
  }

  /// `stream` is on this marker's card.
  void place(stream_ref stream) {
    card_->call("cudaEventRecord", [&] { return cudaEventRecord(event_.get(), stream.handle); });
  }

  /// Holds `stream`, on any card, until this point.
  void hold(stream_ref stream) const {
    stream.card->call("cudaStreamWaitEvent",
                      [&] { return cudaStreamWaitEvent(stream.handle, event_.get(), 0); });
  }

  bool passed() const {
    const cudaError_t status = card_->attempt([&] { return cudaEventQuery(event_.get()); });
    if (status != cudaErrorNotReady) card_->check("cudaEventQuery", status);
    return status == cudaSuccess;
  }

  void wait() const {
    card_->call("cudaEventSynchronize", [&] { return cudaEventSynchronize(event_.get()); });
  }

  /// Both are timed and have been passed.
  double seconds_after(const marker& other) const {
    float milliseconds = 0;
    card_->call("cudaEventElapsedTime", [&] {
      return cudaEventElapsedTime(&milliseconds, other.event_.get(), event_.get());
    });
    return static_cast<double>(milliseconds) / 1000;
  }

 private:
  const cuda_gpu* card_;
  owned_event event_;
};

/// Holds `later` until the work that `earlier` has now is done.
inline void order_streams(stream_ref earlier, stream_ref later) {
  marker point(*earlier.card);
  point.place(earlier);
  point.hold(later);
}

/// Maps a card's timed markers onto the host's steady clock.
class card_clock {
 public:
  explicit card_clock(const cuda_gpu& card) : card_(&card) {}

  double seconds_at(const marker& point) {
    const std::scoped_lock lock(mutex_);
    // CUDA gives intervals as floats, which resolve a microsecond for about ten seconds.
    if (!anchor_ || steady_seconds() - anchor_seconds_ > 10) {
      const owned_stream idle = make_stream(*card_);
      marker fresh(*card_, true);
      fresh.place({card_, idle.get()});
      fresh.wait();
      anchor_seconds_ = steady_seconds();
      anchor_ = std::move(fresh);
    }
    return anchor_seconds_ + point.seconds_after(*anchor_);
  }

 private:
  const cuda_gpu* card_;
  std::mutex mutex_;
  std::optional<marker> anchor_;
  double anchor_seconds_ = 0;
};

class cuda_event final : public event_state {
 public:
  cuda_event(const void* queue, stream_ref stream, bool timed, card_clock& clock)
      : event_state(queue), point_(*stream.card, timed), clock_(&clock) {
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
  card_clock* clock_;
};

}  // namespace berth::detail
