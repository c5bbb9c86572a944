// The device-erased interface that both back ends implement.
#pragma once

#include <berth/backend/fault.hpp>
#include <berth/backend/gemm.hpp>
#include <berth/base/device.hpp>

#include <algorithm>
#include <chrono>
#include <functional>
#include <limits>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace berth {

/// Bytes held by a device's tensors.
struct memory_stats {
  std::size_t in_use = 0;
  std::size_t peak = 0;
  std::size_t limit = std::numeric_limits<std::size_t>::max();
};

namespace detail {

/// The host's clock, on which every device reports its events.
inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// A device's in-order queues.
enum class lane : std::uint8_t { compute, copy, collective };
inline constexpr std::size_t lane_count = 3;

/// A point in one queue.
class event_state {
 public:
  explicit event_state(const void* queue) : queue_(queue) {}
  virtual ~event_state() = default;

  /// A later event of the same queue implies an earlier one.
  const void* queue() const { return queue_; }

  /// Blocks the calling thread until the queue has passed this point.
  virtual void wait() const = 0;

  /// For a timed event: when it was passed, on the steady clock. Waits.
  virtual double seconds() const = 0;

 private:
  const void* queue_;
};
using event = std::shared_ptr<const event_state>;

/// Fills `to` with `bytes` bytes of some source, starting at `offset`.
using byte_source = std::function<void(void* to, std::size_t offset, std::size_t bytes)>;

/// Stands in for a device's own pool. Both calls are in the order of the compute queue.
class memory_source {
 public:
  virtual ~memory_source() = default;

  /// Null if there is no room, and then `why` may tell more.
  virtual void* take(std::size_t bytes, std::string& why) = 0;
  virtual void give(void* data, std::size_t bytes) = 0;
};

struct allocation {
  void* data = nullptr;
  std::size_t bytes = 0;
  std::shared_ptr<memory_source> source{};  ///< none for the device's own pool
};

/// What one tag is bound to: queues, memory, copies and GEMM. Kernels go through `launch`.
class device {
 public:
  device(device_id id, int ordinal)
      : id_(id), name_(text(tag_name(id.kind, ordinal), " (", id, ")")) {}
  device(const device&) = delete;
  device& operator=(const device&) = delete;
  virtual ~device() = default;

  device_id id() const { return id_; }
  bool is_cpu() const { return id_.kind == device_kind::cpu; }
  const std::string& name() const { return name_; }

  /// Memory that work queued on `first_user` from now on may use. Throws `out_of_memory`.
  allocation allocate(std::size_t bytes, lane first_user) {
    const std::scoped_lock lock(memory_mutex_);
    const bool allowed = bytes <= memory_.limit && memory_.in_use <= memory_.limit - bytes;
    std::string why;
    void* data = nullptr;
    if (allowed)
      data = source_ ? take_from_source(bytes, first_user, why) : acquire(bytes, first_user);
    if (data == nullptr) {
      fail<out_of_memory>(name_, " is out of memory: ", format_bytes(bytes),
                          " were asked for with ", format_bytes(memory_.in_use), " in use, of ",
                          format_bytes(std::min(memory_.limit, capacity())), why);
    }
    memory_.in_use += bytes;
    memory_.peak = std::max(memory_.peak, memory_.in_use);
    return {data, bytes, source_};
  }

  /// The memory is reused only after the compute queue's work so far, and after `users`.
  void deallocate(const allocation& block, std::span<const event> users) {
    const std::scoped_lock lock(memory_mutex_);
    memory_.in_use -= block.bytes;
    if (!block.source) return release(block.data, block.bytes, users);
    for (const event& user : users) wait(lane::compute, user);
    block.source->give(block.data, block.bytes);
  }

  /// Later allocations come from `source`, or from the device's own pool if there is none.
  void use_source(std::shared_ptr<memory_source> source) {
    const std::scoped_lock lock(memory_mutex_);
    source_.swap(source);
  }

  memory_stats memory() const {
    const std::scoped_lock lock(memory_mutex_);
    return memory_;
  }

  void reset_peak() {
    const std::scoped_lock lock(memory_mutex_);
    memory_.peak = memory_.in_use;
  }

  void set_limit(std::size_t bytes) {
    const std::scoped_lock lock(memory_mutex_);
    memory_.limit = bytes;
  }

  /// Waits for all queues, then throws what went wrong here or on a device that sent data here.
  void synchronize() {
    drain();
    throw_faults();
  }

  void throw_faults() {
    for (device* source : sources()) source->throw_own_fault();
  }

  /// From now on, a wait here also reports the faults of `source` and of its sources.
  void receive_from(device& source) {
    const auto theirs = source.sources();
    const std::scoped_lock lock(fault_mutex_);
    for (device* other : theirs) {
      if (std::find(sources_.begin(), sources_.end(), other) == sources_.end())
        sources_.push_back(other);
    }
  }

  virtual event record(lane queue, bool timed) = 0;
  event record(lane queue = lane::compute) { return record(queue, false); }

  /// Holds `queue` until `point`, which belongs to a device of the same kind. The host goes on.
  virtual void wait(lane queue, const event& point) = 0;

  /// Queues a write of host bytes. `source` is called before this returns.
  virtual void upload(void* to, std::size_t bytes, const byte_source& source) = 0;

  /// Reads bytes to the host, after the compute queue's work so far. Waits.
  virtual void download(void* to, const void* from, std::size_t bytes) = 0;

  /// Queues a copy from this device or another of the same kind.
  virtual void copy(lane queue, void* to, device& source, const void* from, std::size_t bytes) = 0;

  virtual void gemm(const gemm_call& call) = 0;

  /// Where kernels on this device report bad input.
  virtual fault* faults() = 0;

  /// Bytes that this device has in all, and those that tensors could still get.
  virtual std::size_t capacity() const = 0;
  virtual std::size_t available() = 0;

 protected:
  virtual void* acquire(std::size_t bytes, lane first_user) = 0;  ///< null if there is no room
  virtual void release(void* data, std::size_t bytes, std::span<const event> users) noexcept = 0;
  virtual void drain() = 0;

  /// Throws what queued host work has thrown.
  virtual void rethrow() {}

 private:
  void* take_from_source(std::size_t bytes, lane first_user, std::string& why) {
    void* data = source_->take(bytes, why);
    try {
      if (data != nullptr && first_user != lane::compute) wait(first_user, record());
    } catch (...) {
      source_->give(data, bytes);
      throw;
    }
    return data;
  }

  std::vector<device*> sources() {
    const std::scoped_lock lock(fault_mutex_);
    return sources_;
  }

  void throw_own_fault() {
    rethrow();
    const std::scoped_lock lock(fault_mutex_);
    const std::string message = faults()->take();
    require(message.empty(), message, ", on ", name_);
  }

  device_id id_;
  std::string name_;
  mutable std::mutex memory_mutex_;
  memory_stats memory_;
  std::shared_ptr<memory_source> source_;
  std::mutex fault_mutex_;
  std::vector<device*> sources_{this};
};

}  // namespace detail
}  // namespace berth
