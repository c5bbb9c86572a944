// A CPU device's collectives over MPI.
#pragma once

#include <berth/detail/backend/cpu/convert.hpp>
#include <berth/detail/backend/cpu/device.hpp>
#include <berth/parallel/detail/watchdog.hpp>
#include <berth/parallel/transport.hpp>

#include <mpi.h>

namespace berth::detail {

inline void check_mpi(const char* call, int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(status, reason.data(), &length);
  fail<device_error>(call, " failed: ", std::string(reason.data()));
}

/// Describes a collective, for the ranks to compare. MPI hangs or corrupts data if they disagree.
struct collective_header {
  i64 kind = 0, type = 0, op = 0, root = 0, elements = 0;
  u64 layout = 0;  ///< a hash of the blocks' sizes

  collective_header() = default;
  explicit collective_header(const collective& call)
      : kind(static_cast<i64>(call.kind)),
        type(static_cast<i64>(call.type)),
        op(static_cast<i64>(call.op)),
        root(call.root) {
    for (const collective::block& each : call.blocks) {
      elements += each.count;
      layout = layout * 1'000'003 + static_cast<u64>(each.count);
    }
  }

  friend bool operator==(const collective_header&, const collective_header&) = default;

  friend std::string to_string(const collective_header& header) {
    const auto which = static_cast<collective_kind>(header.kind);
    if (which >= collective_kind::barrier) return to_string(which);
    const std::array ops{" (sum)", " (max)", " (min)"};
    return text(which,
                which == collective_kind::all_reduce || which == collective_kind::reduce_scatter
                    ? ops.at(static_cast<std::size_t>(header.op))
                    : "",
                which == collective_kind::broadcast ? text(" from rank ", header.root) : "", " of ",
                header.elements, " ", static_cast<dtype>(header.type));
  }
};

/// Each device has its own MPI communicator and its own worker, so none waits behind another.
class mpi_connection final : public connection {
 public:
  mpi_connection(device& target, int own_rank, int ranks, MPI_Comm own, double deadline)
      : connection(target, own_rank, ranks), comm_(own), exit_deadline_(deadline) {}

  /// Tells the other ranks that this one exits, so that one that expects a collective fails at
  /// once.
  event leave() { return start({.kind = collective_kind::leave, .deadline = exit_deadline_}); }

 private:
  using requests = std::vector<MPI_Request>;
  static constexpr i64 max_elements = i64{1} << 27;  ///< MPI counts in int

  void queue(collective call) override {
    static_cast<cpu_device&>(place()).enqueue(
        stream_kind::collective, [this, call = std::move(call)] {
          try {
            const countdown limit(call.deadline);
            compare_headers(collective_header(call), limit);
            exchange(call, limit);
          } catch (const std::exception& error) {
            end_rank(rank(), call.kind, " on ", place().name(), ": ", std::string(error.what()));
          }
        });
  }

  static bool finished(MPI_Request& request) {
    int done = 0;
    check_mpi("MPI_Test", MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    return done != 0;
  }

  /// Exchanges and compares headers. It sleeps, to leave the core to compute, and names missing
  /// ranks.
  void compare_headers(const collective_header& mine, const countdown& limit) {
    // Members, because MPI may still use them if this throws.
    headers_.assign(static_cast<std::size_t>(size()), mine);
    requests sends(headers_.size(), MPI_REQUEST_NULL);
    requests receives = sends;
    const auto own = static_cast<std::size_t>(rank());
    for (std::size_t r = 0; r < headers_.size(); ++r) {
      if (r == own) continue;
      const int other = static_cast<int>(r);
      check_mpi("MPI_Irecv",
                MPI_Irecv(&headers_[r], sizeof mine, MPI_BYTE, other, 0, comm_, &receives[r]));
      check_mpi("MPI_Isend",
                MPI_Isend(&headers_[own], sizeof mine, MPI_BYTE, other, 0, comm_, &sends[r]));
    }
    while (true) {
      std::string missing;
      for (std::size_t r = 0; r < headers_.size(); ++r) {
        if (!finished(sends[r]) || !finished(receives[r])) {
          missing += text(missing.empty() ? "rank " : ", rank ", r);
        } else if (headers_[r] != mine) {
          fail<device_error>("this rank is at ", mine, ", but rank ", r, " is at ", headers_[r],
                             "; all ranks must make the same calls in the same order");
        }
      }
      if (missing.empty()) return;
      require<device_error>(!limit.expired(), missing, " did not arrive ", limit);
      std::this_thread::sleep_for(
          std::chrono::duration<double>(std::min(limit.elapsed() / 8, 2e-3)));
    }
  }

  void exchange(const collective& call, const countdown& limit) {
    // MPI has no 16-bit floats, so those are reduced in float and rounded once.
    const bool reduces =
        call.kind == collective_kind::all_reduce || call.kind == collective_kind::barrier;
    const bool widens = reduces && size_of(call.type) == 2;
    requests pending;
    for (const collective::block& data : call.blocks) {
      const auto& [from, to, count, whole] = data;
      const auto bytes = static_cast<std::size_t>(count * size_of(call.type));
      if (widens) {
        reduce_widened(data, call.type, call.op, limit);
      } else if (reduces) {
        if (to != from) std::memcpy(to, from, bytes);
        post_reduce({to, call.type}, count, call.op, pending);
      } else if (call.kind == collective_kind::reduce_scatter) {
        reduce_scatter(data, call.type, call.op, limit);
      } else if (call.kind == collective_kind::all_to_all) {
        post_pieces(static_cast<const char*>(from), static_cast<char*>(to), bytes, pending);
      } else if (call.kind == collective_kind::broadcast) {
        post_broadcast(from, static_cast<char*>(to), bytes, call.root, pending);
      } else {
        for (int r = 0; r < size(); ++r) {
          post_broadcast(from, (view{to, call.type} + data.first_of(r)).as<char>(),
                         static_cast<std::size_t>(data.count_of(r) * size_of(call.type)), r,
                         pending);
        }
      }
    }
    complete(pending, limit);
  }

  void reduce_widened(const collective::block& data, dtype type, collective_op op,
                      const countdown& limit) {
    std::vector<float> wide(static_cast<std::size_t>(data.count));
    read_elements(wide.data(), {const_cast<void*>(data.from), type}, data.count, 1);
    requests pending;
    post_reduce({wide.data(), dtype::f32}, data.count, op, pending);
    complete(pending, limit);
    write_elements({data.to, type}, wide.data(), data.count, 1);
  }

  static MPI_Datatype mpi_type(dtype type) {
    return type == dtype::f32   ? MPI_FLOAT
           : type == dtype::i64 ? MPI_INT64_T
           : type == dtype::i32 ? MPI_INT32_T
           : type == dtype::i8  ? MPI_INT8_T
                                : MPI_UINT8_T;
  }

  static MPI_Op mpi_op(collective_op op) {
    return op == collective_op::sum ? MPI_SUM : (op == collective_op::max ? MPI_MAX : MPI_MIN);
  }

  void reduce_scatter(const collective::block& data, dtype type, collective_op op,
                      const countdown& limit) {
    view from{const_cast<void*>(data.from), type}, to{data.to, type};
    std::vector<float> wide;
    if (size_of(type) == 2) {
      wide.resize(static_cast<std::size_t>((size() + 1) * data.count));
      read_elements(wide.data(), from, data.first_of(size()), 1);
      from = {wide.data(), dtype::f32};
      to = from + size() * data.count;
    }
    requests pending;
    for (int root = 0; root < size(); ++root) {
      for (i64 first = 0; first < data.count_of(root); first += max_elements) {
        const int part = static_cast<int>(std::min(max_elements, data.count_of(root) - first));
        const void* terms = (from + (data.first_of(root) + first)).data;
        void* sum = root == rank() ? (to + first).data : nullptr;
        check_mpi("MPI_Ireduce",
                  MPI_Ireduce(terms == sum ? MPI_IN_PLACE : terms, sum, part, mpi_type(to.type),
                              mpi_op(op), root, comm_, &pending.emplace_back()));
      }
    }
    complete(pending, limit);
    if (!wide.empty()) write_elements({data.to, type}, to.as<float>(), data.count_of(rank()), 1);
  }

  /// Piece r of `from` goes to rank r, and piece r of `to` comes from it.
  void post_pieces(const char* from, char* to, std::size_t bytes, requests& pending) {
    for (int other = 0; other < size(); ++other) {
      for (std::size_t first = 0; first < bytes; first += max_elements) {
        const int part = static_cast<int>(std::min<std::size_t>(max_elements, bytes - first));
        const std::size_t at = static_cast<std::size_t>(other) * bytes + first;
        check_mpi("MPI_Irecv",
                  MPI_Irecv(to + at, part, MPI_BYTE, other, 1, comm_, &pending.emplace_back()));
        check_mpi("MPI_Isend",
                  MPI_Isend(from + at, part, MPI_BYTE, other, 1, comm_, &pending.emplace_back()));
      }
    }
  }

  void post_reduce(view data, i64 count, collective_op op, requests& pending) {
    for (i64 first = 0; first < count; first += max_elements) {
      const int part = static_cast<int>(std::min(max_elements, count - first));
      check_mpi("MPI_Iallreduce",
                MPI_Iallreduce(MPI_IN_PLACE, (data + first).data, part, mpi_type(data.type),
                               mpi_op(op), comm_, &pending.emplace_back()));
    }
  }

  void post_broadcast(const void* from, char* to, std::size_t bytes, int root, requests& pending) {
    if (root == rank() && to != from) std::memcpy(to, from, bytes);
    for (std::size_t first = 0; first < bytes; first += max_elements) {
      const int part = static_cast<int>(std::min<std::size_t>(max_elements, bytes - first));
      check_mpi("MPI_Ibcast",
                MPI_Ibcast(to + first, part, MPI_BYTE, root, comm_, &pending.emplace_back()));
    }
  }

  /// Data moves only while MPI is being called, so this does not sleep.
  static void complete(requests& pending, const countdown& limit) {
    for (MPI_Request& request : pending) {
      while (!finished(request)) {
        if (limit.expired()) fail<device_error>("the data did not arrive ", limit);
        std::this_thread::yield();
      }
    }
  }

  MPI_Comm comm_;
  double exit_deadline_;
  std::vector<collective_header> headers_;
};

}  // namespace berth::detail
