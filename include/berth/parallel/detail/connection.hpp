// What carries collectives between ranks, as plain C++ sees it. berth/parallel/mpi.hpp and nccl.cuh
// register themselves when the program starts, so nothing here needs their headers. The plain
// functions are defined in transport.inl.
#pragma once

#include <berth/base/launcher.hpp>
#include <berth/detail/backend/array.hpp>

#include <atomic>
#include <cstdio>
#include <map>

namespace berth {

enum class collective_op : std::uint8_t;
struct rank_options;

namespace detail {

double default_deadline();

enum class collective_kind : std::uint8_t {
  all_reduce,
  all_gather,
  broadcast,
  reduce_scatter,
  all_to_all,
  barrier,
  leave
};

constexpr const char* to_string(collective_kind kind) {
  constexpr const char* names[] = {"all_reduce", "all_gather", "broadcast", "reduce_scatter",
                                   "all_to_all", "barrier",    "exit"};
  return names[static_cast<int>(kind)];
}

/// One collective over one or more dense blocks. A barrier is an all-reduce by another name.
struct collective {
  struct block {
    const void* from;
    void* to;   ///< may be `from`
    i64 count;  ///< where one side has a piece for each rank, that of one piece
  };

  collective_kind kind = collective_kind::all_reduce;
  dtype type = dtype::f32;
  collective_op op{};
  int root = 0;
  double deadline = 0;
  std::vector<block> blocks{};
};

/// One device's link to its counterparts in the other ranks. It lasts as long as the process.
class connection {
 public:
  connection(device& place, int rank, int size) : place_(&place), rank_(rank), size_(size) {}
  connection(const connection&) = delete;
  connection& operator=(const connection&) = delete;
  virtual ~connection() = default;

  device& place() const { return *place_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Queues `call` behind the compute queue's work so far, and returns its end.
  event start(collective call) {
    place_->check_operands("collective");
    place_->wait(stream_kind::collective, place_->record());
    queue(std::move(call));
    return place_->record(stream_kind::collective);
  }

  /// Set while a reducer is between its first pass and `finish`. How many buckets have left by
  /// then differs between ranks, so no other collective has a place in the common order.
  std::atomic<bool> reducing = false;

 private:
  virtual void queue(collective call) = 0;

  device* place_;
  int rank_, size_;
};

/// What the transports of a process share. Each back end's record has its own `connect`.
struct rank_transports {
  /// Every rank's bytes, in order, through MPI. All give the same number. Waits.
  std::string (*gather_on_host)(const std::string& mine, const launch_info&,
                                double deadline) = nullptr;
  /// Has the launcher end the other ranks.
  std::atomic<void (*)()> abort_job = nullptr;
  std::atomic<bool> connected = false;

  std::mutex mutex;
  std::map<const device*, connection*> by_device;
};

BERTH_SHARED inline rank_transports& transports() {
  static immortal<rank_transports> all;
  return all.value;
}

void check(const rank_options& options);

/// The connection of a device, made on first use. It is null for a process that is alone.
connection* connection_of(device& place, const rank_options& options);

/// Ends the process without destructors, which would wait for collectives that never finish.
[[noreturn]] inline void end_job() {
  std::fflush(nullptr);
  if (const auto abort_job = transports().abort_job.exchange(nullptr)) abort_job();
  std::_Exit(1);
}

}  // namespace detail
}  // namespace berth
