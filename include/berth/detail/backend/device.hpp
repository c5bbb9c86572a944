// The device-erased interface that every back end implements.
#pragma once

#include <berth/detail/backend/backend.hpp>
#include <berth/detail/backend/gemm.hpp>
#include <berth/detail/backend/lineage.hpp>
#include <berth/detail/backend/process.hpp>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <limits>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace berth::detail {

/// The host's clock, on which every device reports its events.
inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// A device's streams. On a CPU each is an in-order work queue.
enum class stream_kind : std::uint8_t { compute, copy, collective };
inline constexpr std::size_t stream_count = 3;

enum class host_direction : std::uint8_t { to_host, to_device };

/// An event: a point in one stream.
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

/// An allocator that replaces a device's own pool. Both calls are ordered on the compute stream.
class memory_source {
 public:
  virtual ~memory_source() = default;

  /// Returns null if memory is exhausted, and may then set `why`.
  virtual void* take(std::size_t bytes, std::string& why) = 0;
  virtual void give(void* data, std::size_t bytes) = 0;
};

struct allocation {
  void* data = nullptr;
  std::size_t bytes = 0;
  std::shared_ptr<memory_source> source{};  ///< none for the device's own pool
};

class gpu_device;

/// The device behind a tag: streams, memory, copies and GEMM. Kernels go through `launch`.
class device : public std::enable_shared_from_this<device> {
 public:
  /// `record` outlives the device.
  device(const detail::backend& record, device_id id, int ordinal)
      : device(record, id, text(tag_name(id.kind, ordinal), " (", id, ")")) {}
  device(const detail::backend& record, device_id id, std::string name)
      : backend_(&record), id_(id), name_(std::move(name)) {}
  device(const device&) = delete;
  device& operator=(const device&) = delete;
  virtual ~device() = default;

  device_id id() const { return id_; }
  const std::string& name() const { return name_; }
  const detail::backend& backend() const { return *backend_; }
  const backend_tuning& tuning() const { return backend_->tuning; }

  /// Null unless this device has CUDA's streams.
  virtual gpu_device* as_gpu() { return nullptr; }

  /// Whether this process is a child of `fork`, and its parent had used the device.
  bool inherited() const { return process_.inherited(); }

  /// Throws in such a child. Call it before any lock or wait, which could deadlock there.
  void require_own_process() const {
    require(process_.claim(), name_,
            " was in use before fork, and a child process cannot use it; fork before the first "
            "tensor is made, or exec in the child");
  }

  /// Call just before queuing work. Throws if a pointer that this thread has taken from an array
  /// since the last such call belongs to another device.
  void check_operands(const char* operation) const {
    const operand_devices seen = std::exchange(operand_devices::current(), {});
    const device* stray = seen.first == this ? seen.other : seen.first;
    if (stray != nullptr) refuse_stray(operation, *stray);
  }

  [[noreturn, gnu::cold, gnu::noinline]] void refuse_stray(const char* operation,
                                                           const device& stray) const {
    fail(operation, ": the devices differ, ", name_, " and ", stray.name_,
         "; call transfer. A family's block serves every device, so it keeps a tensor as a "
         "member, not in a static variable");
  }

  /// Stream-ordered allocation, for work queued on `first_user` from now on. Throws
  /// `out_of_memory`.
  allocation allocate(std::size_t bytes, stream_kind first_user) {
    require_own_process();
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

  /// The memory is reused only after the compute stream's work so far, and after `users`.
  void deallocate(const allocation& block, std::span<const event> users) {
    const std::scoped_lock lock(memory_mutex_);
    memory_.in_use -= block.bytes;
    if (!block.source) return release(block.data, block.bytes, users);
    for (const event& user : users) wait(stream_kind::compute, user);
    block.source->give(block.data, block.bytes);
  }

  /// Later allocations come from `source`, or from the device's own pool if there is none.
  void use_source(std::shared_ptr<memory_source> source) {
    const auto lock = lock_memory();
    source_.swap(source);
  }

  memory_stats memory() const {
    const auto lock = lock_memory();
    return memory_;
  }

  void reset_peak() {
    const auto lock = lock_memory();
    memory_.peak = memory_.in_use;
  }

  void set_limit(std::size_t bytes) {
    const auto lock = lock_memory();
    memory_.limit = bytes;
  }

  /// Waits for all streams, then throws the faults of this device and of those that sent it data.
  void synchronize() {
    require_own_process();
    wait_by([&] { drain(); });
    throw_faults();
  }

  /// Calls `wait`, which must wait for the compute stream, and settles the finished checks.
  template <class Wait>
  void wait_by(Wait wait) {
    lineage::current().close_check();
    const u64 start = next_moment();
    wait();
    checks_.settle(start);
  }

  /// After a wait: throws a fault that this thread's work, or what it has read, depends on.
  void throw_faults_of_thread() {
    for (device* source : sources()) source->throw_own_fault({});
    lineage::current().prune();
  }

  /// Like `throw_faults_of_thread`, but also throws any fault not yet reported to a thread.
  void throw_faults() {
    for (device* source : sources()) source->throw_own_fault(source->checks_.unreported());
    lineage::current().prune();
  }

  /// Starts the check of the work that this thread queues next on the compute stream.
  std::shared_ptr<queued_check> open_check() {
    require_own_process();
    lineage& own = lineage::current();
    own.close_check();
    auto check = checks_.open(*this, fault_records(), own.thread());
    if (!check) {
      wait_by([&] { record()->wait(); });
      check = checks_.open(*this, fault_records(), own.thread());
    }
    require<device_error>(check != nullptr, name_, " has unfinished work of ", fault_record_count,
                          " threads; let them call synchronize");
    own.open_check(check);
    return check;
  }

  /// The fault record for the kernels that this thread launches next. It is valid until the thread
  /// calls this again, queues a host function or waits.
  fault* faults() { return open_check()->record(); }

  /// From now on, a wait here also reports the faults of `source` and of its sources.
  void receive_from(device& source) {
    require_own_process();
    source.require_own_process();
    const auto theirs = source.sources();
    const std::scoped_lock lock(sources_mutex_);
    for (device* other : theirs) {
      if (std::find(sources_.begin(), sources_.end(), other) == sources_.end())
        sources_.push_back(other);
    }
  }

  virtual event record(stream_kind queue, bool timed) = 0;
  event record(stream_kind queue = stream_kind::compute) { return record(queue, false); }

  /// Makes `queue` wait for `point`, an event of the same back end. The host does not block.
  virtual void wait(stream_kind queue, const event& point) = 0;

  /// Queues a write of host bytes. `source` is called before this returns.
  virtual void upload(void* to, std::size_t bytes, const byte_source& source) = 0;

  /// Reads bytes to the host, after the compute stream's work so far. Waits.
  virtual void download(void* to, const void* from, std::size_t bytes) = 0;

  /// Queues a copy from this device or another of the same back end.
  virtual void copy(stream_kind queue, void* to, device& source, const void* from,
                    std::size_t bytes) = 0;

  /// Host memory for `copy_host`, which a GPU pins. Throws `out_of_memory`.
  virtual std::shared_ptr<char> allocate_host(std::size_t bytes) {
    std::shared_ptr<char> data(static_cast<char*>(std::malloc(bytes)), std::free);
    require<out_of_memory>(data != nullptr, "the host has no ", format_bytes(bytes), " to offload");
    return data;
  }

  /// Queues a copy on the copy stream, to or from memory that `allocate_host` gave.
  virtual void copy_host(void* on_device, void* on_host, std::size_t bytes,
                         host_direction direction) {
    const bool out = direction == host_direction::to_host;
    copy(stream_kind::copy, out ? on_host : on_device, *this, out ? on_device : on_host, bytes);
  }

  virtual void gemm(const gemm_call& call) = 0;

  /// Whether `gemm` takes `addresses` of operands of this type. It always does for floats.
  virtual bool takes_addresses(dtype /*type*/) const { return true; }

  /// The device's total bytes, and the bytes still available to tensors.
  virtual std::size_t capacity() const = 0;
  virtual std::size_t available() = 0;

 protected:
  static constexpr std::size_t fault_record_count = 4096;

  /// `fault_record_count` records that this device's kernels can write.
  virtual std::span<fault> fault_records() = 0;

  virtual void* acquire(std::size_t bytes,
                        stream_kind first_user) = 0;  ///< null if there is no room
  virtual void release(void* data, std::size_t bytes, std::span<const event> users) noexcept = 0;
  virtual void drain() = 0;

  /// Throws what berth's own queued host work has thrown.
  virtual void rethrow() {}

 private:
  /// Unlike queuing work, querying memory does not claim the device for this process.
  std::unique_lock<std::mutex> lock_memory() const {
    if (inherited()) require_own_process();
    return std::unique_lock(memory_mutex_);
  }

  void* take_from_source(std::size_t bytes, stream_kind first_user, std::string& why) {
    void* data = source_->take(bytes, why);
    try {
      if (data != nullptr && first_user != stream_kind::compute) wait(first_user, record());
    } catch (...) {
      source_->give(data, bytes);
      throw;
    }
    return data;
  }

  std::vector<device*> sources() {
    const std::scoped_lock lock(sources_mutex_);
    return sources_;
  }

  /// Throws the first fault. Later ones mostly follow from it, and are marked as reported.
  void throw_own_fault(check_list checks) {
    rethrow();
    lineage& own = lineage::current();
    checks.insert(checks.begin(), own.checks().begin(), own.checks().end());
    std::exception_ptr first;
    for (const auto& check : checks) {
      if (check->place() != this || !check->concerns(own.thread()) || !check->failed()) continue;
      const std::exception_ptr error = check->report_to(own.thread(), name_);
      if (!first) first = error;
    }
    if (!first) return;
    own.prune();
    std::rethrow_exception(first);
  }

  const detail::backend* backend_;
  device_id id_;
  std::string name_;
  mutable std::mutex memory_mutex_;
  memory_stats memory_;
  std::shared_ptr<memory_source> source_;
  mutable process_claim process_;
  device_checks checks_;
  std::mutex sources_mutex_;
  std::vector<device*> sources_{this};
};

}  // namespace berth::detail
