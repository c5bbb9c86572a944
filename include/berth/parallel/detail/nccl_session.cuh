// Initializes and monitors NCCL, and registers it as the transport of GPUs.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/parallel/communicator.hpp>
#include <berth/parallel/detail/gpu_claims.hpp>
#include <berth/parallel/detail/nccl_connection.cuh>
#include <berth/parallel/detail/rendezvous_server.hpp>

#include <cmath>
#include <deque>

namespace berth::detail {

/// The process's connections, and the thread that watches them. The host uses the connections in
/// one order on all ranks, which is what NCCL needs to run them concurrently.
class nccl_session {
 public:
  BERTH_SHARED static nccl_session& instance() {
    static immortal<nccl_session> single;
    return single.value;
  }

  connection& connect(cuda_device& place, const launch_info& launch, const rank_options& options) {
    rank_ = launch.rank;
    deadline_ = options.deadline;
    prepare_environment(launch, options);
    const bootstrap_data gathered = rendezvous(place, launch, options.deadline);
    if (!options.allow_shared_cards) claims_.add(gathered.claims);
    connection& made = join(place, launch, options, gathered.id);
    if (first_ == nullptr) first_ = &made;
    return made;
  }

  connection& adopt(cuda_device& place, ncclComm_t comm) {
    require(comm != nullptr, "adopt_communicator: the communicator is null");
    std::mutex& comm_mutex = mutex_of(comm);
    std::unique_lock lock(comm_mutex);
    int gpu = 0;
    int rank = 0;
    int size = 0;
    call_nccl(place.gpu(), "ncclCommCuDevice", [&] { return ncclCommCuDevice(comm, &gpu); });
    require(gpu == place.id().index, "adopt_communicator: the communicator is on cuda:", gpu,
            ", not on ", place.name(), "; name the tag that is bound to that GPU");
    call_nccl(place.gpu(), "ncclCommUserRank", [&] { return ncclCommUserRank(comm, &rank); });
    call_nccl(place.gpu(), "ncclCommCount", [&] { return ncclCommCount(comm, &size); });
    lock.unlock();
    check_direct_access(place, rank, size);
    return keep(place, rank, size, comm, &comm_mutex);
  }

 private:
  /// The result of the rendezvous.
  struct bootstrap_data {
    ncclUniqueId id{};  ///< rank 0's
    std::string claims;
  };

  struct adopted_rank {
    int gpu, rank, size;
  };

  // NOLINTBEGIN(concurrency-mt-unsafe): the environment is NCCL's only way to take these
  static void set_variable(const char* name, const std::string& value) {
    setenv(name, value.c_str(), 1);
  }
  static void unset_variable(const char* name) { unsetenv(name); }
  // NOLINTEND(concurrency-mt-unsafe)

  void prepare_environment(const launch_info& launch, const rank_options& options) {
    // NCCL refuses two ranks on one GPU, unless it takes them to be on different machines.
    if (options.allow_shared_cards && environment("NCCL_HOSTID").empty())
      set_variable("NCCL_HOSTID", text("berth-rank-", launch.rank));
    // berth uses NCCL_COMM_ID for its own rendezvous, and unsets it: NCCL would make every id that
    // address, refuse ranks outside its subnet, and accept any job's. Users also set it to choose a
    // network.
    if (auto named = read_comm_id()) named_ = std::move(named);
    unset_variable("NCCL_COMM_ID");
    if (!environment("NCCL_SOCKET_IFNAME").empty()) return;
    // By itself NCCL listens on an outward interface, even for ranks on one machine.
    if (on_one_machine(launch, host_of_rank_0(launch, named_))) {
      set_variable("NCCL_SOCKET_IFNAME", "=lo");
    } else if (named_) {
      const watchdog limit(launch.rank, text("looking up ", named_->host), options.deadline);
      const std::string network = interface_beside(named_->host);
      if (!network.empty()) set_variable("NCCL_SOCKET_IFNAME", "=" + network);
    }
  }

  /// Exchanges the unique id over MPI if there is one, else over the first connection, else over
  /// TCP.
  bootstrap_data rendezvous(cuda_device& place, const launch_info& launch, double deadline) const {
    const bool over_mpi =
        launch.launcher == launcher_kind::open_mpi && transports().gather_on_host != nullptr;
    bootstrap_data gathered;
    if (launch.rank == 0) {
      const watchdog limit(launch.rank, "starting NCCL", deadline);
      call_nccl(place.gpu(), "ncclGetUniqueId", [&] { return ncclGetUniqueId(&gathered.id); });
    }
    const std::string id(gathered.id.internal, sizeof gathered.id.internal);
    const std::string claim = gpu_claims::claim(place.identity(), place.name());
    std::string all;  // rank 0's id, and then each rank's claim
    if (over_mpi || first_ != nullptr) {
      const watchdog limit(launch.rank, text("connecting ", place.name()), deadline);
      const auto gather = [&](const std::string& mine) {
        return over_mpi ? transports().gather_on_host(mine, launch, deadline)
                        : gather_on_gpu(mine, deadline);
      };
      all = gather(id).substr(0, id.size());
      all += gather(claim);
    } else {
      all = gather_at(find_rendezvous_address(launch, named_), launch,
                      launch.rank == 0 ? id + claim : claim, deadline);
    }
    require<device_error>(
        all.size() == id.size() + claim.size() * static_cast<std::size_t>(launch.size),
        "communicator: the ranks do not understand each other; start the same program in all");
    all.copy(gathered.id.internal, id.size());
    gathered.claims = all.substr(id.size());
    return gathered;
  }

  std::string gather_on_gpu(const std::string& mine, double deadline) const {
    const array own = upload(first_->place(), dtype::u8, {mine.size()}, mine.data());
    const array all = rank_group{first_, deadline}.run({collective_kind::all_gather}, own);
    std::string bytes(all.bytes(), '\0');
    download(bytes.data(), all);
    return bytes;
  }

  connection& join(cuda_device& place, const launch_info& launch, const rank_options& options,
                   const ncclUniqueId& id) {
    const watchdog limit(launch.rank, text("connecting ", place.name()), options.deadline);
    ncclComm_t comm = nullptr;
    try {
      call_nccl(place.gpu(), "ncclCommInitRank", [&] {
        const ncclResult_t status = ncclCommInitRank(&comm, launch.size, id, launch.rank);
        return nccl_outcome(comm, status);
      });
    } catch (const device_error& error) {
      const std::string reason = error.what();
      if (!blames_shared_gpu(reason)) fail<device_error>("communicator: ", reason);
      fail<device_error>(
          "communicator: ", reason, "; rank ", launch.rank, "'s GPU is ", place.identity(),
          options.allow_shared_cards ? "; unset NCCL_HOSTID, so that each rank gets its own"
                                     : gpu_claims::advice);
    }
    owned_.emplace_back(comm, destroy_on_gpu<ncclCommDestroy>{place.id().index});
    const bool blocking = environment("NCCL_COMM_BLOCKING") != "0";
    return keep(place, launch.rank, launch.size, comm, blocking ? nullptr : &mutex_of(comm));
  }

  /// Older NCCL lets two ranks of one process access each other's buffers directly, and berth's
  /// pools are closed to peers. NCCL does not tell which ranks share a process, so a different rank
  /// on another GPU, with the same world size, is assumed to be in the same communicator.
  void check_direct_access(const cuda_device& place, int rank, int size) {
    int version = 0;
    call_nccl(place.gpu(), "ncclGetVersion", [&] { return ncclGetVersion(&version); });
    if (version >= NCCL_VERSION(2, 28, 0) ||
        environment_number("NCCL_P2P_DIRECT_DISABLE", 0) != 0 ||
        environment_number("NCCL_P2P_DISABLE", 0) != 0)
      return;
    const std::scoped_lock lock(mutex_);
    for (const adopted_rank& other : adopted_) {
      require(other.size != size || other.rank == rank || other.gpu == place.id().index,
              "adopt_communicator: this process has ranks ", other.rank, " and ", rank, " of ",
              size,
              ", and NCCL before 2.28 would let one's GPU write to the other's tensors, which it "
              "cannot reach; start the program with NCCL_P2P_DIRECT_DISABLE=1, or update NCCL");
    }
    adopted_.push_back({place.id().index, rank, size});
  }

  /// The second wording is NCCL's from 2.30.
  static bool blames_shared_gpu(const std::string& reason) {
    return reason.find("Duplicate GPU") != std::string::npos ||
           reason.find("using the same GPU") != std::string::npos;
  }

  /// A communicator that is adopted twice has two connections, but one mutex.
  std::mutex& mutex_of(ncclComm_t comm) {
    const std::scoped_lock lock(mutex_);
    return comm_mutexes_[comm];
  }

  connection& keep(cuda_device& place, int rank, int size, ncclComm_t comm,
                   std::mutex* comm_mutex) {
    const std::scoped_lock lock(mutex_);
    if (!watching_) {
      watching_.emplace([this] { check_progress(); });
      std::atexit([] { instance().leave(); });  // before CUDA shuts down
    }
    if (size > 1) transports().connected = true;
    return connections_.emplace_back(place, rank, size, comm, comm_mutex);
  }

  /// Drains and destroys the communicators. A collective that is done here may still be sending.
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
  std::map<ncclComm_t, std::mutex> comm_mutexes_;
  std::vector<adopted_rank> adopted_;
  std::optional<host_and_port> named_;  ///< what NCCL_COMM_ID was
  connection* first_ = nullptr;         ///< carries the ids of later ones, where MPI does not
  std::vector<owned<ncclComm_t, ncclCommDestroy>> owned_;
  int rank_ = 0;
  double deadline_ = HUGE_VAL;
  gpu_claims claims_;
  std::optional<watchdog> watching_;
};

BERTH_REGISTRATION void register_nccl() {
  backend_of(device_kind::gpu).transport.connect = [](device& place, const launch_info& launch,
                                                      const rank_options& options) -> connection& {
    return nccl_session::instance().connect(static_cast<cuda_device&>(place), launch, options);
  };
}

}  // namespace berth::detail
