// Ranks on GPUs, over NCCL. One file of a program includes this; `berth::nccl` has that file.
#pragma once

#include <berth/backend/copy.hpp>
#include <berth/backend/cuda/device.cuh>
#include <berth/parallel/communicator.hpp>
#include <berth/parallel/rendezvous.hpp>
#include <berth/parallel/watchdog.hpp>

#include <nccl.h>

#include <cmath>
#include <deque>

namespace berth {
namespace detail {

inline std::string nccl_reason(ncclResult_t status) {
  const std::string last = ncclGetLastError(nullptr);
  return text(std::string(ncclGetErrorString(status)),
              last.empty() ? "" : text(" (", trimmed(last), ")"));
}

/// Calls `work` with the card current.
template <class Work>
void call_nccl(const cuda_card& card, const char* what, Work work) {
  ncclResult_t status = ncclSuccess;
  card.call(what, [&] {
    status = work();
    return cudaSuccess;
  });
  if (status != ncclSuccess)
    fail<device_error>(what, " failed on ", card.name(), ": ", nccl_reason(status));
}

class nccl_connection final : public connection {
 public:
  nccl_connection(cuda_device& target, int own_rank, int ranks, ncclComm_t comm)
      : connection(target, own_rank, ranks), card_(&target.card()), comm_(comm) {}

  /// Ends the process if the oldest collective has failed or is overdue. Returns whether any is
  /// left.
  bool check_progress() {
    const std::scoped_lock lock(mutex_);
    while (!pending_.empty()) {
      flight& oldest = pending_.front();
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
  struct flight {
    collective_kind kind;
    double deadline;
    marker ready, done;
    bool queued = false;
    std::optional<countdown> limit{};  ///< from when this rank had nothing else to wait for
  };

  bool passed(flight& oldest) {
    if (oldest.queued) {
      if (oldest.done.passed()) return true;
      call_nccl(*card_, "NCCL", [&] { return state(); });
    }
    if (!oldest.limit && oldest.ready.passed()) oldest.limit.emplace(oldest.deadline);
    if (oldest.limit && oldest.limit->expired())
      fail<device_error>("it did not finish ", *oldest.limit);
    return false;
  }

  ncclResult_t state() const {
    ncclResult_t found = ncclSuccess;
    const ncclResult_t status = ncclCommGetAsyncError(comm_, &found);
    return status != ncclSuccess ? status : found;
  }

  void queue(collective call) override {
    const stream_ref stream{card_, static_cast<cuda_device&>(place()).stream(lane::collective)};
    flight next{call.kind, call.deadline, marker(*card_), marker(*card_)};
    next.ready.place(stream);
    // Watched from before the call, as NCCL blocks the host while it connects a new route.
    std::unique_lock lock(mutex_);
    flight& watched = pending_.emplace_back(std::move(next));
    lock.unlock();
    try {
      call_nccl(*card_, "NCCL", [&] { return post_group(call, stream.handle); });
      watched.done.place(stream);
    } catch (const std::exception& error) {
      end_rank(rank(), call.kind, " on ", place().name(), ": ", std::string(error.what()));
    }
    lock.lock();
    watched.queued = true;
  }

  /// NCCL fuses a group's reductions, so a bucket needs no packing.
  ncclResult_t post_group(const collective& call, cudaStream_t stream) const {
    ncclResult_t status = ncclGroupStart();
    for (const collective::block& each : call.blocks) {
      if (status == ncclSuccess) status = post(call, each, stream);
    }
    if (status == ncclSuccess) status = ncclGroupEnd();
    while (status == ncclInProgress) status = state();  // an adopted one may be non-blocking
    return status;
  }

  ncclResult_t post(const collective& call, const collective::block& data,
                    cudaStream_t stream) const {
    constexpr std::array types{ncclFloat32, ncclBfloat16, ncclFloat16, ncclInt64,
                               ncclInt32,   ncclInt8,     ncclUint8,   ncclUint8};
    constexpr std::array ops{ncclSum, ncclMax, ncclMin};
    const ncclDataType_t type = types.at(static_cast<std::size_t>(call.type));
    const auto count = static_cast<std::size_t>(data.count);
    if (call.kind == collective_kind::all_gather)
      return ncclAllGather(data.from, data.to, count, type, comm_, stream);
    if (call.kind == collective_kind::broadcast)
      return ncclBroadcast(data.from, data.to, count, type, call.root, comm_, stream);
    return ncclAllReduce(data.from, data.to, count, type, ops.at(static_cast<std::size_t>(call.op)),
                         comm_, stream);
  }

  const cuda_card* card_;
  ncclComm_t comm_;
  std::mutex mutex_;
  std::deque<flight> pending_;
};

/// The process's connections, and the thread that watches them. The host uses the connections in
/// one order on all ranks, which is what NCCL needs to run them side by side.
class nccl_session {
 public:
  BERTH_SHARED static nccl_session& instance() {
    static immortal<nccl_session> single;
    return single.value;
  }

  connection& connect(cuda_device& place, const launch_info& launch, const rank_options& options) {
    rank_ = launch.rank;
    deadline_ = options.deadline;
    const watchdog limit(launch.rank, text("connecting ", place.name()), options.deadline);
    const bool over_mpi =
        launch.launcher == launcher_kind::open_mpi && transports().gather_on_host != nullptr;
    // NCCL refuses two ranks on one card, unless it takes them to be on different machines.
    if (options.allow_shared_cards && environment("NCCL_HOSTID").empty())
      set_variable("NCCL_HOSTID", text("berth-rank-", launch.rank));
    const std::string claim = card_claims::claim(place.identity(), place.name());
    if (!over_mpi && first_ == nullptr) return connect_by_address(place, launch, options, claim);

    ncclUniqueId id{};
    if (launch.rank == 0)
      call_nccl(place.card(), "ncclGetUniqueId", [&] { return ncclGetUniqueId(&id); });
    const auto gather = [&](const std::string& mine) {
      return over_mpi ? transports().gather_on_host(mine, launch, options.deadline)
                      : gather_on_card(mine, options.deadline);
    };
    const std::string claims = gather(claim);
    if (!options.allow_shared_cards) claims_.add(claims);
    std::memcpy(id.internal, gather({id.internal, sizeof id.internal}).data(), sizeof id.internal);
    return join(place, launch, id);
  }

  connection& adopt(cuda_device& place, ncclComm_t comm) {
    require(comm != nullptr, "adopt_communicator: the communicator is null");
    int card = 0;
    int rank = 0;
    int size = 0;
    call_nccl(place.card(), "ncclCommCuDevice", [&] { return ncclCommCuDevice(comm, &card); });
    require(card == place.id().index, "adopt_communicator: the communicator is on cuda:", card,
            ", not on ", place.name(), "; name the tag that is bound to that card");
    call_nccl(place.card(), "ncclCommUserRank", [&] { return ncclCommUserRank(comm, &rank); });
    call_nccl(place.card(), "ncclCommCount", [&] { return ncclCommCount(comm, &size); });
    return keep(place, rank, size, comm);
  }

 private:
  // NOLINTBEGIN(concurrency-mt-unsafe): the environment is NCCL's only way to take these
  static void set_variable(const char* name, const std::string& value) {
    setenv(name, value.c_str(), 1);
  }
  static void unset_variable(const char* name) { unsetenv(name); }
  // NOLINTEND(concurrency-mt-unsafe)

  /// NCCL's own rendezvous. There is no way yet to compare cards, so NCCL is the first to notice.
  connection& connect_by_address(cuda_device& place, const launch_info& launch,
                                 const rank_options& options, const std::string& claim) {
    const std::string address = rendezvous_address(launch);
    require<device_error>(!address.empty(), "communicator: rank ", launch.rank,
                          " does not know where rank 0 is; set MASTER_ADDR to its host",
                          launch.launcher == launcher_kind::open_mpi ? ", or link berth::mpi" : "");
    set_variable("NCCL_COMM_ID", address);
    try {
      ncclUniqueId id{};
      call_nccl(place.card(), "ncclGetUniqueId", [&] { return ncclGetUniqueId(&id); });
      first_ = &join(place, launch, id);
    } catch (const device_error& error) {
      unset_variable("NCCL_COMM_ID");
      const std::string reason = error.what();
      const bool shared = reason.find("Duplicate GPU") != std::string::npos;
      fail<device_error>(
          "communicator: ", reason,
          shared
              ? text("; rank ", launch.rank, "'s card is ", place.identity(), card_claims::advice)
              : text("; the ranks were to meet at ", address, ", which NCCL_COMM_ID can change"));
    }
    // While it is set, every new id is that same address.
    unset_variable("NCCL_COMM_ID");
    const std::string claims = gather_on_card(claim, options.deadline);
    if (!options.allow_shared_cards) claims_.add(claims);
    return *first_;
  }

  std::string gather_on_card(const std::string& mine, double deadline) const {
    const array own = upload(first_->place(), dtype::u8, {mine.size()}, mine.data());
    const array all = rank_group{first_, deadline}.run({collective_kind::all_gather}, own);
    std::string bytes(all.bytes(), '\0');
    download(bytes.data(), all);
    return bytes;
  }

  connection& join(cuda_device& place, const launch_info& launch, const ncclUniqueId& id) {
    ncclComm_t comm = nullptr;
    call_nccl(place.card(), "ncclCommInitRank",
              [&] { return ncclCommInitRank(&comm, launch.size, id, launch.rank); });
    owned_.emplace_back(comm, destroy_on_card<ncclCommDestroy>{place.id().index});
    return keep(place, launch.rank, launch.size, comm);
  }

  connection& keep(cuda_device& place, int rank, int size, ncclComm_t comm) {
    const std::scoped_lock lock(mutex_);
    if (!watching_) {
      watching_.emplace([this] { check_progress(); });
      std::atexit([] { instance().leave(); });  // before CUDA shuts down
    }
    if (size > 1) transports().connected = true;
    return connections_.emplace_back(place, rank, size, comm);
  }

  /// A collective that is done here may still have data on its way to the others.
  void leave() {
    watching_.reset();
    while (check_progress()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    const watchdog limit(rank_, "closing NCCL's communicators", deadline_);
    owned_.clear();
  }

  bool check_progress() {
    const std::scoped_lock lock(mutex_);
    bool busy = false;
    for (nccl_connection& each : connections_) busy = each.check_progress() || busy;
    return busy;
  }

  std::mutex mutex_;
  std::deque<nccl_connection> connections_;
  connection* first_ = nullptr;  ///< carries the ids of later ones, where MPI does not
  std::vector<owned<ncclComm_t, ncclCommDestroy>> owned_;
  int rank_ = 0;
  double deadline_ = HUGE_VAL;
  card_claims claims_;
  std::optional<watchdog> watching_;
};

inline bool register_nccl() {
  transports().nccl = [](device& place, const launch_info& launch,
                         const rank_options& options) -> connection& {
    return nccl_session::instance().connect(static_cast<cuda_device&>(place), launch, options);
  };
  return true;
}

inline const bool nccl_transport = register_nccl();

}  // namespace detail

/// A communicator over the caller's `comm`, which is on `D`'s card. The caller still owns it, and
/// may destroy it after `synchronize<D>()`.
template <Gpu D>
communicator<D> adopt_communicator(ncclComm_t comm, const rank_options& options = {}) {
  using namespace detail;
  check(options);
  connection& link =
      nccl_session::instance().adopt(static_cast<cuda_device&>(device_for<D>()), comm);
  return access::typed<communicator<D>>(rank_group{&link, options.deadline});
}

}  // namespace berth
