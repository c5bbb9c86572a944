// The part of NCCL that berth uses, on the simulated runtime, between real processes.
// A process runs its collectives in the order of their calls, whatever their communicators, so
// ranks that disagree on that order hang here, as they can on real GPUs.
// BERTH_SIMULATED_NCCL is the version that it reports, and whose messages it gives, by default
// 22809.
#include <cuda_runtime.h>
// The shim comes first.
#include <berth/base/element.hpp>

#include <atomic>
#include <cstring>
#include <list>
#include <ranks/simulated_bootstrap.hpp>
#include <ranks/worker.hpp>
#include <simulator/runtime/machine.hpp>

using namespace simulator;
using namespace std::chrono_literals;
using berth::dtype;
using berth::detail::environment;
using berth::detail::i64;
using simulated_nccl::failure;
using std::chrono::steady_clock;

// NOLINTBEGIN(readability-identifier-naming)
struct ncclComm {
  ncclComm(const ncclUniqueId& id, int own_rank, int ranks, bool blocks_host)
      : rank(own_rank), size(ranks), blocking(blocks_host), peers(id, rank, size) {}

  int gpu = current_gpu;
  int rank, size;
  bool blocking;
  simulated_nccl::links peers;
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::vector<char> mail;  ///< what all ranks have last sent to this one

  // A non-blocking one launches a group's collectives later, and is in progress until then.
  std::vector<std::function<ncclResult_t()>> group;
  steady_clock::time_point busy_until;
  int groups = 0;
  std::atomic<int> callers = 0;
};

namespace {

struct library {
  std::list<ncclComm> comms;
  std::string last_error;
  point latest;
  ncclComm_t grouped = nullptr;  ///< the non-blocking communicator of the open group
};

library& nccl() {
  static berth::detail::immortal<library> single;
  return single.value;
}

int version() { return berth::detail::environment_number("BERTH_SIMULATED_NCCL", 22809); }

template <class Body>
ncclResult_t nccl_call(const char* call, Body body) try {
  return on_gpu(call, body) == cudaSuccess ? ncclSuccess : ncclInvalidArgument;
} catch (const failure& failed) {
  nccl().last_error = failed.warning;
  return failed.status;
}

/// Unlocks the simulator while a call waits for other ranks, so that a watchdog can use it.
struct machine_released {
  machine_released() { state().mutex.unlock(); }
  machine_released(const machine_released&) = delete;
  machine_released& operator=(const machine_released&) = delete;
  ~machine_released() { state().mutex.lock(); }
};

/// A collective whose peer has gone never ends. Only the communicator's state tells.
std::vector<char> gather_or_hang(ncclComm_t comm, const void* mine, std::size_t bytes) {
  const machine_released meanwhile;
  try {
    return comm->peers.gather(mine, bytes);
  } catch (const failure& failed) {
    comm->error = failed.status;
  }
  while (true) std::this_thread::sleep_for(1s);
}

/// Runs `body`, which NCCL runs without a lock although it may free the communicator's group.
/// The pause makes it likely that a second thread is caught.
template <class Body>
ncclResult_t unguarded(ncclComm_t comm, Body body) {
  const bool alone = ++comm->callers == 1;
  std::this_thread::sleep_for(1ms);
  const std::scoped_lock lock(state().mutex);
  if (!alone) report("two threads use a non-blocking communicator at once");
  const ncclResult_t status = body();
  --comm->callers;
  return status;
}

ncclResult_t progress_of(ncclComm_t comm) {
  if (comm->error != ncclSuccess || comm->blocking) return comm->error;
  return unguarded(comm, [&] {
    if (steady_clock::now() < comm->busy_until) return ncclInProgress;
    if (nccl().grouped == comm) return ncclSuccess;
    for (const auto& launch : std::exchange(comm->group, {})) {
      if (const ncclResult_t status = launch(); status != ncclSuccess) return status;
    }
    return ncclSuccess;
  });
}

ncclResult_t ready(ncclComm_t comm) {
  const ncclResult_t status = progress_of(comm);
  return status == ncclInProgress ? ncclInvalidArgument : status;
}

dtype type_of(ncclDataType_t type) {
  const std::map<ncclDataType_t, dtype> types{
      {ncclFloat32, dtype::f32}, {ncclBfloat16, dtype::bf16}, {ncclFloat16, dtype::f16},
      {ncclInt64, dtype::i64},   {ncclInt32, dtype::i32},     {ncclInt8, dtype::i8},
      {ncclUint8, dtype::u8}};
  return types.at(type);
}

template <class T>
void reduce_as(const std::vector<char>& all, void* to, std::size_t count, ncclRedOp_t op) {
  const auto* from = reinterpret_cast<const T*>(all.data());
  auto* out = static_cast<T*>(to);
  for (std::size_t i = 0; i < all.size() / sizeof(T); ++i) {
    T& sum = out[i % count];
    if (i < count || (op == ncclMax && from[i] > sum) || (op == ncclMin && from[i] < sum))
      sum = from[i];
    else if (op == ncclSum)
      sum = static_cast<T>(sum + from[i]);
  }
}

void reduce(ncclDataType_t type, const std::vector<char>& all, void* to, std::size_t count,
            ncclRedOp_t op) {
  constexpr std::array reducers{
      reduce_as<float>,        reduce_as<berth::bf16>, reduce_as<berth::f16>,  reduce_as<i64>,
      reduce_as<std::int32_t>, reduce_as<std::int8_t>, reduce_as<std::uint8_t>};
  reducers.at(static_cast<std::size_t>(type_of(type)))(all, to, count, op);
}

/// Queues `deliver(every rank's bytes)`, which writes `copies` times the input's size, or with
/// `-copies` that share of it.
template <class Deliver>
ncclResult_t post(const char* call, const void* from, void* to, std::size_t count,
                  ncclDataType_t type, int copies, ncclComm_t comm, cudaStream_t on,
                  Deliver deliver) {
  const auto queue_it = [=] {
    expect_current("communicator", comm->gpu);
    stream& queue = own_stream(on);
    const std::size_t bytes =
        count * static_cast<std::size_t>(berth::detail::size_of(type_of(type)));
    if (bytes == 0) return;
    const auto work = [=] { deliver(gather_or_hang(comm, from, bytes)); };
    queue.push({.work = work,
                .touched = {memory_on(comm->gpu, from, bytes),
                            memory_on(comm->gpu, to,
                                      copies > 0 ? bytes * static_cast<std::size_t>(copies)
                                                 : bytes / static_cast<std::size_t>(-copies))},
                .after = nccl().latest});
    nccl().latest = queue.end();
  };
  if (comm->blocking) return nccl_call(call, queue_it);
  if (const ncclResult_t status = ready(comm); status != ncclSuccess) return status;
  return unguarded(comm, [&] {
    nccl().grouped = comm;
    comm->group.emplace_back([=] { return nccl_call(call, queue_it); });
    return ncclSuccess;
  });
}

/// Refuses ranks that share a GPU, and ranks on one machine that cannot see each other's.
void check_gpus(const ncclComm& comm) {
  struct rank_info {
    std::size_t host, gpu;
  };
  const rank_info mine{std::hash<std::string_view>()(environment("NCCL_HOSTID")),
                       static_cast<std::size_t>(comm.gpu)};
  const auto bytes = comm.peers.gather(&mine, sizeof mine);
  const auto* rank_infos = reinterpret_cast<const rank_info*>(bytes.data());
  for (int other = 0; other < comm.size; ++other) {
    if (other == comm.rank || rank_infos[other].host != mine.host) continue;
    if (!environment("SLURM_GPUS_PER_TASK").empty())
      throw failure{ncclUnhandledCudaError, "Cuda failure 101 'invalid device ordinal'"};
    if (rank_infos[other].gpu != mine.gpu) continue;
    if (version() >= 23000)
      throw failure{ncclInvalidUsage, "Multiple Ranks are using the same GPU/Partition."};
    throw failure{ncclInvalidUsage, text("Duplicate GPU detected : rank ", comm.rank, " and rank ",
                                         other, " both on CUDA device ", comm.gpu)};
  }
}

ncclResult_t join(ncclComm_t* comm, int size, const ncclUniqueId& id, int rank, bool blocking) {
  const ncclResult_t status = nccl_call("ncclCommInitRank", [&] {
    std::list<ncclComm> own;  // another thread may be joining too
    {
      const machine_released meanwhile;
      check_gpus(own.emplace_back(id, rank, size, blocking));
    }
    *comm = &own.back();
    nccl().comms.splice(nccl().comms.end(), own);
  });
  if (status != ncclSuccess || blocking) return status;
  (*comm)->busy_until = steady_clock::now() + 20ms;
  return ncclInProgress;
}

}  // namespace

ncclResult_t ncclGetVersion(int* found) { return *found = version(), ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call(__func__, [&] { *id = simulated_nccl::make_id(); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, size, id, rank, environment("NCCL_COMM_BLOCKING") != "0");
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return join(comm, size, id, rank, config->blocking != 0);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return nccl_call(__func__, [&] { expect_current("communicator", comm->gpu); });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t on) {
  return post(__func__, from, to, count, type, 1, comm, on,
              [=](const auto& all) { reduce(type, all, to, count, op); });
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t on) {
  return post(__func__, from, to, count, type, 1, comm, on, [=](const auto& all) {
    if (root == comm->rank) reduce(type, all, to, count, op);
  });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t on) {
  const auto ranks = static_cast<std::size_t>(comm->size);
  return post(__func__, from, to, count * ranks, type, -comm->size, comm, on, [=](const auto& all) {
    std::vector<char> sums(all.size() / ranks);
    reduce(type, all, sums.data(), count * ranks, op);
    std::memcpy(to, sums.data() + sums.size() / ranks * static_cast<std::size_t>(comm->rank),
                sums.size() / ranks);
  });
}

// Only for an all-to-all in which every rank sends to each in turn, and then receives.
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t on) {
  return post(__func__, from, const_cast<void*>(from), count, type, 1, comm, on,
              [=](const auto& all) {
                if (peer == comm->rank) comm->mail = all;
              });
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t on) {
  return post(__func__, to, to, count, type, 1, comm, on, [=](const auto& all) {
    const std::size_t bytes = all.size() / static_cast<std::size_t>(comm->size);
    std::memcpy(to, comm->mail.data() + bytes * static_cast<std::size_t>(peer), bytes);
  });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t on) {
  return post(__func__, from, to, count, type, comm->size, comm, on,
              [=](const auto& all) { std::memcpy(to, all.data(), all.size()); });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t on) {
  return post(__func__, from, to, count, type, 1, comm, on, [=](const auto& all) {
    const std::size_t bytes = all.size() / static_cast<std::size_t>(comm->size);
    std::memcpy(to, all.data() + bytes * static_cast<std::size_t>(root), bytes);
  });
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  ncclComm_t comm = nccl().grouped;
  if (comm == nullptr) return ncclSuccess;
  return unguarded(comm, [&] {
    nccl().grouped = nullptr;
    // The first groups connect routes. That takes long enough for a watchdog to look twice.
    comm->busy_until = steady_clock::now() + (++comm->groups <= 3 ? 120ms : 2ms);
    return ncclInProgress;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* found) {
  return *found = progress_of(comm), ncclSuccess;
}
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* gpu) { return *gpu = comm->gpu, ready(comm); }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return *rank = comm->rank, ready(comm);
}
ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return *size = comm->size, ready(comm); }

const char* ncclGetErrorString(ncclResult_t status) {
  if (status == ncclInProgress) return "in progress";
  if (status == ncclRemoteError) return "remote error";
  return status == ncclInvalidUsage ? "invalid usage" : "error";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return nccl().last_error.c_str(); }
// NOLINTEND(readability-identifier-naming)

long waits_so_far() { return simulator::host_waits(); }

namespace {

/// Runs last, so it covers every thread and the shutdown.
[[gnu::destructor]] void print_gpus() {
  std::string gpus;
  for (const int gpu : gpus_with_context()) gpus += text(" ", gpu);
  std::printf("rank %d touched cards%s.\n", berth::read_launcher().rank, gpus.c_str());
}

}  // namespace
