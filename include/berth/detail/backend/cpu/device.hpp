// A CPU device: worker queues, a share of the cores and a memory pool.
#pragma once

#include <berth/detail/backend/cpu/gemm.hpp>
#include <berth/detail/backend/cpu/machine.hpp>
#include <berth/detail/backend/cpu/pool.hpp>
#include <berth/detail/backend/records.hpp>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>

namespace berth::detail {

class cpu_device final : public device {
 public:
  /// The cores are divided among the request's siblings.
  explicit cpu_device(const device_request& request)
      : device(backend_of(device_kind::cpu), request.id, request.ordinal),
        siblings_(request.siblings) {
    // Linux overcommits memory, and kills the process when it touches too much.
    set_limit(capacity_);
    host_isa();
  }

  int threads() const {
    const int chosen = chosen_threads_;
    return chosen > 0 ? chosen : larger(1, cores_ / *siblings_);
  }
  void set_threads(int threads) { chosen_threads_ = threads; }

  /// For a new device with one caller at a time, who would wait anyway: computing on that thread
  /// saves two wake-ups. oneDNN's part sets that thread's OpenMP count to 1.
  void compute_on_calling_thread() { queue_of(stream_kind::compute).make_synchronous(); }

  void enqueue(stream_kind queue, std::function<void()> task) {
    queue_of(queue).push(std::move(task));
  }

  /// See `work_queue::push_at_once`.
  void enqueue_at_once(stream_kind queue, std::function<void()> task) {
    queue_of(queue).push_at_once(std::move(task));
  }

  /// Queues `body(first, last)` over ranges that cover `count` items, each of about `cost`
  /// elements.
  [[gnu::noinline]] void enqueue_ranges(i64 count, i64 cost, std::function<void(i64, i64)> body,
                                        int ranges_per_thread = 8) {
    const int width = threads();
    const i64 size = larger(divide_up(1 << 14, larger<i64>(cost, 1)),
                            divide_up(count, i64{width} * ranges_per_thread));
    enqueue(stream_kind::compute, [this, count, size, width, body = std::move(body)] {
      workers_.run(width, divide_up(count, size),
                   [&](i64 part, int) { body(part * size, smaller(count, (part + 1) * size)); });
    });
  }

  bool owns(const void* address) const { return !inherited() && pool_.contains(address); }

  using device::record;
  event record(stream_kind queue, bool timed) override {
    work_queue& target = queue_of(queue);
    if (!timed) return std::make_shared<cpu_event>(target, target.latest());
    auto time = std::make_shared<double>();
    return std::make_shared<cpu_event>(target, target.push([time] { *time = steady_seconds(); }),
                                       time);
  }

  void wait(stream_kind queue, const event& point) override {
    if (point->queue() == &queue_of(queue) || static_cast<const cpu_event&>(*point).passed())
      return;
    enqueue_at_once(queue, [point] { point->wait(); });
  }

  void upload(void* to, std::size_t bytes, const byte_source& source) override {
    work_queue& compute = queue_of(stream_kind::compute);
    // Staging needs a second copy of the tensor, so a large upload waits for the queue instead.
    if (staged_ + bytes > max_staged)
      compute.wait(compute.latest());
    else if (!compute.passed(compute.latest()))
      return stage(to, bytes, source);
    source(to, 0, bytes);
  }

  void download(void* to, const void* from, std::size_t bytes) override {
    record()->wait();
    std::memcpy(to, from, bytes);
  }

  void copy(stream_kind queue, void* to, device& /*source*/, const void* from,
            std::size_t bytes) override {
    const auto part = [to, from](i64 first, i64 last) {
      std::memcpy(static_cast<char*>(to) + first, static_cast<const char*>(from) + first,
                  static_cast<std::size_t>(last - first));
    };
    if (queue == stream_kind::compute && bytes > (1 << 20))
      enqueue_ranges(static_cast<i64>(bytes), 1, part);
    else
      enqueue(queue, [part, bytes] { part(0, static_cast<i64>(bytes)); });
  }

  void gemm(const gemm_call& call) override {
    enqueue(stream_kind::compute,
            [this, call, width = threads()] { gemm_(call, workers_, width); });
  }

  std::size_t capacity() const override { return capacity_; }
  std::size_t available() override {
    const memory_stats now = memory();
    const std::size_t share = std::min(
        now.limit, capacity_ / static_cast<std::size_t>(*siblings_ * read_launcher().local_size));
    return share - std::min(share, now.in_use);
  }

  void drain() override {
    if (inherited()) return;  // at the exit of a child of fork, whose queues have no workers
    for (work_queue& queue : queues_) queue.wait(queue.latest());
  }

 private:
  static constexpr std::size_t max_staged = std::size_t{32} << 20;

  work_queue& queue_of(stream_kind queue) {
    require_own_process();
    return queues_[static_cast<std::size_t>(queue)];
  }

  std::span<fault> fault_records() override { return faults_; }

  void stage(void* to, std::size_t bytes, const byte_source& source) {
    std::vector<char> staging(bytes);
    source(staging.data(), 0, bytes);
    staged_ += bytes;
    enqueue(stream_kind::compute, [this, to, staging = std::move(staging)] {
      std::memcpy(to, staging.data(), staging.size());
      staged_ -= staging.size();
    });
  }

  void* acquire(std::size_t bytes, stream_kind first_user) override {
    const auto block = pool_.take(bytes, first_user);
    if (first_user != stream_kind::compute)
      wait(first_user, std::make_shared<cpu_event>(queue_of(stream_kind::compute), block.ticket));
    return block.data;
  }

  void release(void* data, std::size_t bytes, std::span<const event> users) noexcept override {
    pool_.give(data, bytes, users);
  }

  void rethrow() override {
    for (work_queue& queue : queues_) queue.rethrow();
  }

  const std::atomic<int>* siblings_;
  int cores_ = usable_cores();
  std::size_t capacity_ = usable_memory();
  std::atomic<int> chosen_threads_ = environment_number("BERTH_CPU_THREADS", 0);
  std::atomic<std::size_t> staged_ = 0;
  std::vector<fault> faults_{fault_record_count};
  thread_pool workers_;
  host_gemm gemm_{backend()};
  std::array<work_queue, stream_count> queues_;
  host_pool pool_{queues_[0]};
};

}  // namespace berth::detail
