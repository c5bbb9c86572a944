// One GPU's collectives over an NCCL communicator, and the check on their progress.
#pragma once

#include <berth/detail/backend/cuda/device.cuh>
#include <berth/parallel/detail/watchdog.hpp>

#include <nccl.h>

#include <deque>

namespace berth::detail {

inline std::string nccl_reason(ncclResult_t status) {
  const std::string last = ncclGetLastError(nullptr);
  const bool hidden_gpu = last.find("invalid device ordinal") != std::string::npos &&
                          !environment("SLURM_JOB_ID").empty();
  return text(std::string(ncclGetErrorString(status)),
              last.empty() ? "" : text(" (", trimmed(last), ")"),
              hidden_gpu ? "; NCCL must see the GPUs of the machine's other ranks, so give srun "
                           "--gpus-per-node, not --gpus-per-task"
                         : "");
}

inline ncclResult_t nccl_state(ncclComm_t comm) {
  ncclResult_t found = ncclSuccess;
  const ncclResult_t status = ncclCommGetAsyncError(comm, &found);
  return status != ncclSuccess ? status : found;
}

/// The final status of a call that returned `status`. Polls a non-blocking communicator for it.
inline ncclResult_t nccl_outcome(ncclComm_t comm, ncclResult_t status) {
  for (; status == ncclInProgress; status = nccl_state(comm)) std::this_thread::yield();
  return status;
}

/// Calls `work` with the GPU current.
template <class Work>
void call_nccl(const cuda_gpu& gpu, const char* what, Work work) {
  ncclResult_t status = ncclSuccess;
  gpu.call(what, [&] {
    status = work();
    return cudaSuccess;
  });
  if (status != ncclSuccess)
    fail<device_error>(what, " failed on ", gpu.name(), ": ", nccl_reason(status));
}

class nccl_connection final : public connection {
 public:
  /// If `comm` may be non-blocking, every call on it holds `comm_mutex`: querying its state frees a
  /// finished group, and NCCL has no lock for that. For a blocking one it is null, so that a
  /// failure is seen even while the host is stuck in NCCL.
  nccl_connection(cuda_device& target, int own_rank, int ranks, ncclComm_t comm,
                  std::mutex* comm_mutex)
      : connection(target, own_rank, ranks),
        gpu_(&target.gpu()),
        comm_(comm),
        comm_mutex_(comm_mutex) {}

  /// Ends the process if the oldest collective has failed or is overdue. Returns whether any is
  /// left.
  bool check_progress() {
    const std::scoped_lock lock(mutex_);
    while (!pending_.empty()) {
      pending_call& oldest = pending_.front();
      try {
        if (!passed(oldest)) return true;
      } catch (const std::exception& error) {
        end_rank(rank(), oldest.kind, " on ", place().name(), ": ", std::string(error.what()));
      }
      pending_.pop_front();
    }
    return false;
  }

 private:
  struct pending_call {
    collective_kind kind;
    double deadline;
    marker ready, done;
    bool queued = false;
    std::optional<countdown> limit{};  ///< runs from when this rank is ready
  };

  bool passed(pending_call& oldest) {
    if (oldest.queued) {
      if (oldest.done.passed()) return true;
      call_nccl(*gpu_, "NCCL", [&] { return failure(); });
    }
    if (!oldest.limit && oldest.ready.passed()) oldest.limit.emplace(oldest.deadline);
    if (oldest.limit && oldest.limit->expired())
      fail<device_error>("it did not finish ", *oldest.limit);
    return false;
  }

  /// The communicator's error, if any. It never waits for the mutex, since the caller enforces the
  /// deadline. A thread that holds the mutex sees a failure itself.
  ncclResult_t failure() const {
    const auto lock = comm_mutex_ != nullptr ? std::unique_lock(*comm_mutex_, std::try_to_lock)
                                             : std::unique_lock<std::mutex>();
    if (comm_mutex_ != nullptr && !lock) return ncclSuccess;
    const ncclResult_t status = nccl_state(comm_);
    return status == ncclInProgress ? ncclSuccess : status;
  }

  void queue(collective call) override {
    const stream_ref stream{gpu_,
                            static_cast<cuda_device&>(place()).stream(stream_kind::collective)};
    pending_call next{call.kind, call.deadline, marker(*gpu_), marker(*gpu_)};
    next.ready.place(stream);
    // Watched from before the call, as NCCL blocks the host while it connects a new route.
    std::unique_lock lock(mutex_);
    pending_call& watched = pending_.emplace_back(std::move(next));
    lock.unlock();
    try {
      call_nccl(*gpu_, "NCCL", [&] { return post_group(call, stream.handle); });
      watched.done.place(stream);
    } catch (const std::exception& error) {
      end_rank(rank(), call.kind, " on ", place().name(), ": ", std::string(error.what()));
    }
    lock.lock();
    watched.queued = true;
  }

  /// NCCL fuses a group's reductions, so a bucket needs no packing.
  ncclResult_t post_group(const collective& call, cudaStream_t stream) const {
    const auto lock =
        comm_mutex_ != nullptr ? std::unique_lock(*comm_mutex_) : std::unique_lock<std::mutex>();
    ncclResult_t status = ncclGroupStart();
    for (const collective::block& each : call.blocks) {
      if (status == ncclSuccess) status = post(call, each, stream);
    }
    if (status == ncclSuccess) status = ncclGroupEnd();
    return nccl_outcome(comm_, status);
  }

  ncclResult_t post(const collective& call, const collective::block& data,
                    cudaStream_t stream) const {
    constexpr std::array types{ncclFloat32, ncclBfloat16, ncclFloat16, ncclInt64,
                               ncclInt32,   ncclInt8,     ncclUint8,   ncclUint8};
    constexpr std::array ops{ncclSum, ncclMax, ncclMin};
    const ncclDataType_t type = types.at(static_cast<std::size_t>(call.type));
    const auto count = static_cast<std::size_t>(data.count);
    const ncclRedOp_t op = ops.at(static_cast<std::size_t>(call.op));
    if (data.count_of(size() - 1) < data.count) return post_uneven(call, data, type, op, stream);
    if (call.kind == collective_kind::all_gather)
      return ncclAllGather(data.from, data.to, count, type, comm_, stream);
    if (call.kind == collective_kind::broadcast)
      return ncclBroadcast(data.from, data.to, count, type, call.root, comm_, stream);
    if (call.kind == collective_kind::all_to_all) return post_pieces(data, call.type, stream);
    if (call.kind == collective_kind::reduce_scatter)
      return ncclReduceScatter(data.from, data.to, count, type, op, comm_, stream);
    return ncclAllReduce(data.from, data.to, count, type, op, comm_, stream);
  }

  /// NCCL's all-gather and reduce-scatter need equal pieces, so each piece is a call of its own.
  ncclResult_t post_uneven(const collective& call, const collective::block& data,
                           ncclDataType_t type, ncclRedOp_t op, cudaStream_t stream) const {
    const bool gathers = call.kind == collective_kind::all_gather;
    const view whole{gathers ? data.to : const_cast<void*>(data.from), call.type};
    ncclResult_t status = ncclSuccess;
    for (int root = 0; root < size() && data.count_of(root) > 0 && status == ncclSuccess; ++root) {
      void* piece = (whole + data.first_of(root)).data;
      const auto count = static_cast<std::size_t>(data.count_of(root));
      const bool own = root == rank();
      status = gathers
                   ? ncclBroadcast(own ? data.from : piece, piece, count, type, root, comm_, stream)
                   : ncclReduce(piece, own ? data.to : piece, count, type, op, root, comm_, stream);
    }
    return status;
  }

  /// Within a group, sends and receives make progress together.
  ncclResult_t post_pieces(const collective::block& data, dtype type, cudaStream_t stream) const {
    const auto bytes = static_cast<std::size_t>(data.count * size_of(type));
    const auto at = [bytes](int other) { return static_cast<std::size_t>(other) * bytes; };
    ncclResult_t status = ncclSuccess;
    for (int other = 0; other < size() && status == ncclSuccess; ++other)
      status = ncclSend(static_cast<const char*>(data.from) + at(other), bytes, ncclUint8, other,
                        comm_, stream);
    for (int other = 0; other < size() && status == ncclSuccess; ++other)
      status =
          ncclRecv(static_cast<char*>(data.to) + at(other), bytes, ncclUint8, other, comm_, stream);
    return status;
  }

  const cuda_gpu* gpu_;
  ncclComm_t comm_;
  std::mutex* comm_mutex_;
  std::mutex mutex_;  ///< guards `pending_`
  std::deque<pending_call> pending_;
};

}  // namespace berth::detail
