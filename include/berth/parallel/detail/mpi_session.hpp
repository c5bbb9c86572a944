// Initializes and finalizes MPI, and registers it as the transport of CPU devices.
#pragma once

#include <berth/parallel/detail/mpi_connection.hpp>
#include <berth/parallel/detail/rendezvous.hpp>

#include <deque>

namespace berth::detail {

/// MPI as this process uses it. berth finalizes MPI only if it was the one to initialize it.
class mpi_session {
 public:
  BERTH_SHARED static mpi_session& started(const launch_info& launch, double deadline) {
    static immortal<mpi_session> single;
    const std::scoped_lock lock(single.value.mutex_);
    if (!single.value.ready_) single.value.start(launch, deadline);
    return single.value;
  }

  /// Like `started`, but throws unless MPI's world is the launcher's: each process might train
  /// alone.
  static mpi_session& for_job(const launch_info& launch, double deadline) {
    mpi_session& session = started(launch, deadline);
    const auto [rank, size] = position(MPI_COMM_WORLD);
    require<device_error>(rank == launch.rank && size == launch.size,
                          "communicator: the launcher says rank ", launch.rank, " of ", launch.size,
                          ", but MPI says rank ", rank, " of ", size,
                          "; use this MPI's own mpirun, or srun --mpi=pmix");
    return session;
  }

  connection& connect(device& place, MPI_Comm over, double deadline) {
    const auto [rank, size] = position(over);
    const watchdog limit(rank, text("connecting ", place.name()), deadline);
    MPI_Comm own = MPI_COMM_NULL;
    check_mpi("MPI_Comm_dup", MPI_Comm_dup(over, &own));
    check_mpi("MPI_Comm_set_errhandler", MPI_Comm_set_errhandler(own, MPI_ERRORS_RETURN));
    const std::scoped_lock lock(mutex_);
    return connections_.emplace_back(place, rank, size, own, deadline);
  }

  static std::string gather(const std::string& mine, const launch_info& launch, double deadline) {
    for_job(launch, deadline);
    const watchdog limit(launch.rank, "the rendezvous of the ranks", deadline);
    std::string all(mine.size() * static_cast<std::size_t>(launch.size), '\0');
    const int bytes = static_cast<int>(mine.size());
    check_mpi("MPI_Allgather", MPI_Allgather(mine.data(), bytes, MPI_BYTE, all.data(), bytes,
                                             MPI_BYTE, MPI_COMM_WORLD));
    return all;
  }

 private:
  static std::pair<int, int> position(MPI_Comm comm) {
    std::pair<int, int> found;
    check_mpi("MPI_Comm_rank", MPI_Comm_rank(comm, &found.first));
    check_mpi("MPI_Comm_size", MPI_Comm_size(comm, &found.second));
    return found;
  }

  void start(const launch_info& launch, double deadline) {
    rank_ = launch.rank;
    deadline_ = deadline;
    int initialized = 0;
    int level = 0;
    MPI_Initialized(&initialized);
    if (initialized == 0) {
      // Open MPI's TCP transport listens on all addresses, even where shared memory does the work.
      if (on_one_machine(launch))
        setenv("OMPI_MCA_btl", "self,vader", 0);  // NOLINT(concurrency-mt-unsafe)
      const watchdog limit(rank_, "MPI's start-up", deadline);
      check_mpi("MPI_Init_thread", MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level));
      std::atexit([] { started({}, 0).finalize(); });
    }
    MPI_Query_thread(&level);
    require<device_error>(level == MPI_THREAD_MULTIPLE,
                          "communicator: collectives run on worker threads, so MPI must be "
                          "initialized with MPI_THREAD_MULTIPLE");
    // MPI_Finalize deletes this attribute first, whoever calls it.
    const auto on_finalize = [](MPI_Comm, int, void* session, void*) {
      static_cast<mpi_session*>(session)->leave();
      return int{MPI_SUCCESS};
    };
    int key = 0;
    check_mpi("MPI_Comm_create_keyval",
              MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key, nullptr));
    check_mpi("MPI_Comm_set_attr", MPI_Comm_set_attr(MPI_COMM_SELF, key, this));
    transports().abort_job = [] {
      const countdown timeout(5);
      const watchdog limit([timeout] {
        if (timeout.expired()) std::_Exit(1);
      });
      MPI_Abort(MPI_COMM_WORLD, 1);
    };
    transports().connected = true;
    ready_ = true;
  }

  void leave() {
    std::vector<event> ends;
    for (; left_ < connections_.size(); ++left_) ends.push_back(connections_[left_].leave());
    for (const event& end : ends) end->wait();
  }

  void finalize() {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized != 0) return;
    leave();
    transports().abort_job = nullptr;
    const watchdog limit(rank_, "MPI_Finalize", deadline_);
    MPI_Finalize();
  }

  std::mutex mutex_;
  bool ready_ = false;
  int rank_ = 0;
  double deadline_ = 0;
  std::deque<mpi_connection> connections_;
  std::size_t left_ = 0;
};

BERTH_REGISTRATION void register_mpi() {
  backend_of(device_kind::cpu).transport.connect = [](device& place, const launch_info& launch,
                                                      const rank_options& options) -> connection& {
    return mpi_session::for_job(launch, options.deadline)
        .connect(place, MPI_COMM_WORLD, options.deadline);
  };
  transports().gather_on_host = mpi_session::gather;
}

}  // namespace berth::detail
