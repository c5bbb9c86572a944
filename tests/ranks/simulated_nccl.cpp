// The part of NCCL that berth uses, on the simulated runtime, between real processes over MPI.
// A process runs its collectives in the order of their calls, whatever their communicators, so
// ranks that disagree on that order hang here, as they can on real cards.
#include <cuda_runtime.h>
// The shim comes first.
#include <berth/parallel/nccl.cuh>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <mpi.h>
#include <unistd.h>

#include <ranks/worker.hpp>
#include <simulator/runtime/machine.hpp>

using namespace simulator;
using berth::dtype;
using berth::detail::environment;
using berth::detail::i64;

// NOLINTBEGIN(readability-identifier-naming)
struct ncclComm {
  int card, rank, size;
};

namespace {

struct library {
  std::deque<ncclComm> comms;
  std::set<std::string> used_ids;
  std::string last_error;
  point latest;
  int ids = 0;
};

library& nccl() {
  static berth::detail::immortal<library> single;
  return single.value;
}

template <class Body>
ncclResult_t nccl_call(const char* call, Body body) {
  return on_card(call, body) == cudaSuccess ? ncclSuccess : ncclInvalidArgument;
}

/// Every rank's bytes. The machine is free meanwhile, so that a watchdog can look at it.
std::vector<char> gather(const void* mine, std::size_t bytes, int size) {
  std::vector<char> all(bytes * static_cast<std::size_t>(size));
  const int count = static_cast<int>(bytes);
  state().mutex.unlock();
  MPI_Allgather(mine, count, MPI_BYTE, all.data(), count, MPI_BYTE, MPI_COMM_WORLD);
  state().mutex.lock();
  return all;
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

/// Queues `deliver(every rank's bytes)`, which writes `copies` times the input's size.
template <class Deliver>
ncclResult_t post(const char* call, const void* from, void* to, std::size_t count,
                  ncclDataType_t type, int copies, ncclComm_t comm, cudaStream_t on,
                  Deliver deliver) {
  return nccl_call(call, [&] {
    expect_current("communicator", comm->card);
    stream& queue = own_stream(on);
    const std::size_t bytes =
        count * static_cast<std::size_t>(berth::detail::size_of(type_of(type)));
    if (bytes == 0) return;
    const auto work = [=] { deliver(gather(from, bytes, comm->size)); };
    queue.push({.work = work,
                .touched = {memory_on(comm->card, from, bytes),
                            memory_on(comm->card, to, bytes * static_cast<std::size_t>(copies))},
                .after = nccl().latest});
    nccl().latest = queue.end();
  });
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  const std::string address(environment("NCCL_COMM_ID"));
  (address.empty() ? text(getpid(), "/", ++nccl().ids) : address)
      .copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  // The launcher that berth sees may be a pretended one, and then nothing has started MPI.
  berth::detail::transports().gather_on_host("", {.rank = rank, .size = size}, 60);
  bool duplicate = false;
  const ncclResult_t status = nccl_call(__func__, [&] {
    const std::string name = id.internal;
    expect(nccl().used_ids.insert(name).second, "the id ", name, " has been used before");
    const auto ids = gather(id.internal, sizeof id.internal, size);
    expect(name == ids.data(), "the id is ", name, ", but rank 0 has another");
    if (rank == 0 && !environment("NCCL_COMM_ID").empty())
      std::printf("rank 0 listens at %s\n", name.c_str());
    const std::size_t seat =
        std::hash<std::string>()(text(environment("NCCL_HOSTID"), "/", current_card));
    const auto bytes = gather(&seat, sizeof seat, size);
    const auto* seats = reinterpret_cast<const std::size_t*>(bytes.data());
    for (int other = 0; other < size; ++other) {
      if (other == rank || seats[other] != seat) continue;
      duplicate = true;
      nccl().last_error = text("Duplicate GPU detected : rank ", rank, " and rank ", other,
                               " both on CUDA device ", current_card);
    }
    *comm = &nccl().comms.emplace_back(ncclComm{current_card, rank, size});
  });
  return duplicate ? ncclInvalidUsage : status;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return nccl_call(__func__, [&] { expect_current("communicator", comm->card); });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t on) {
  constexpr std::array reducers{
      reduce_as<float>,        reduce_as<berth::bf16>, reduce_as<berth::f16>,  reduce_as<i64>,
      reduce_as<std::int32_t>, reduce_as<std::int8_t>, reduce_as<std::uint8_t>};
  const auto reduce = reducers.at(static_cast<std::size_t>(type_of(type)));
  return post(__func__, from, to, count, type, 1, comm, on,
              [=](const auto& all) { reduce(all, to, count, op); });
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
ncclResult_t ncclGroupEnd() { return ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* found) {
  return *found = ncclSuccess;
}
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* card) {
  return *card = comm->card, ncclSuccess;
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return *rank = comm->rank, ncclSuccess;
}
ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t /*status*/) { return "invalid usage"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return nccl().last_error.c_str(); }
// NOLINTEND(readability-identifier-naming)

void check_adoption(berth::gpu<0> /*tag*/) {
  using namespace berth;
  const launch_info launch = read_launcher();
  if (launch.size == 1) return;
  ncclComm_t comm = nullptr;
  enqueue<gpu<0>>(
      [&](cudaStream_t) { ncclCommInitRank(&comm, launch.size, {"the caller's"}, launch.rank); });
  EXPECT(throws([&] { adopt_communicator<gpu<1>>(comm); }, "the communicator is on cuda:"));
  const auto adopted = adopt_communicator<gpu<0>>(comm);
  EXPECT(adopted.rank() == launch.rank);
  EXPECT(to_vector(adopted.all_reduce(ones<std::int32_t, gpu<0>>({})))[0] == launch.size);
}

long waits_so_far() { return simulator::host_waits(); }

namespace {

/// Runs last, so it covers every thread and the shutdown.
[[gnu::destructor]] void print_cards() {
  std::string cards;
  for (const int card : cards_with_context()) cards += text(" ", card);
  std::printf("rank %d touched cards%s.\n", berth::read_launcher().rank, cards.c_str());
}

}  // namespace
