// The interface of a transport for collectives. berth/parallel/mpi.hpp and nccl.cuh register
// themselves at start-up, so nothing here needs their headers. The free functions are defined in
// transport.inl.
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

struct variable;

BERTH_LAZY double default_deadline();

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
    i64 count;  ///< of one rank's piece, where a side has a piece per rank
    /// For an all-gather or a reduce-scatter: the side with all pieces ends after so many elements,
    /// so the last pieces may be shorter, or empty. Its own piece may be a rank's other side.
    i64 whole = std::numeric_limits<i64>::max();

    i64 first_of(int rank) const { return std::min(rank * count, whole); }
    i64 count_of(int rank) const { return first_of(rank + 1) - first_of(rank); }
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

  /// Queues `call` after the compute stream's work so far, and returns the event of its end.
  event start(collective call) {
    place_->check_operands("collective");
    place_->wait(stream_kind::collective, place_->record());
    queue(std::move(call));
    return place_->record(stream_kind::collective);
  }

  /// Set while a reducer is between its first pass and `finish`. Ranks may differ in how many
  /// buckets they have sent, so any other collective would be out of order.
  std::atomic<bool> reducing = false;

 private:
  virtual void queue(collective call) = 0;

  device* place_;
  int rank_, size_;
};

/// A communicator with its device erased.
struct rank_group {
  connection* link = nullptr;  ///< null with a single rank
  double deadline = 0;

  int rank() const { return link != nullptr ? link->rank() : 0; }
  int size() const { return link != nullptr ? link->size() : 1; }

  BERTH_LAZY array run(collective call, const array& x) const;

  /// The result of `forward`, whose gradient goes through `backward`. Either may be left out.
  BERTH_LAZY variable recorded(const std::optional<collective>& forward,
                               const std::optional<collective>& backward, const variable& x) const;

  BERTH_LAZY void barrier(device& place) const;
};

/// What the transports of a process share. Each back end's record has its own `connect`.
struct rank_transports {
  /// An all-gather of equally long strings through MPI. Waits.
  std::string (*gather_on_host)(const std::string& mine, const launch_info&,
                                double deadline) = nullptr;
  /// Makes the launcher end the other ranks.
  std::atomic<void (*)()> abort_job = nullptr;
  std::atomic<bool> connected = false;

  std::mutex mutex;
  std::map<const device*, connection*> by_device;
};

BERTH_SHARED inline rank_transports& transports() {
  static immortal<rank_transports> all;
  return all.value;
}

BERTH_LAZY void check(const rank_options& options);

/// The connection of a device, made on first use. It is null with a single rank.
BERTH_LAZY connection* connection_of(device& place, const rank_options& options);

/// Ends the process without destructors, which would wait for collectives that never finish.
[[noreturn]] inline void end_job() {
  std::fflush(nullptr);
  if (const auto abort_job = transports().abort_job.exchange(nullptr)) abort_job();
  std::_Exit(1);
}

}  // namespace detail
}  // namespace berth
