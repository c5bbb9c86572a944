// The worker's check of a caller's NCCL communicator, real or simulated.
#include <cuda_runtime.h>
// The simulator's shim comes first.
#include <berth/parallel/nccl.cuh>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <future>
#include <ranks/worker.hpp>

using namespace berth;

namespace {

/// Calls `work` with the first GPU current.
template <class Work>
void on_first_gpu(Work work) {
  enqueue<gpu<0>>([&](cudaStream_t) { work(); });
}

ncclComm_t callers_communicator(const communicator<gpu<0>>& ranks, bool blocking) {
  ncclUniqueId id{};
  if (ranks.rank() == 0) on_first_gpu([&] { EXPECT(ncclGetUniqueId(&id) == ncclSuccess); });
  std::vector<std::uint8_t> bytes(std::begin(id.internal), std::end(id.internal));
  bytes = to_vector(ranks.broadcast(from_vector<std::uint8_t, gpu<0>>(bytes)));
  std::memcpy(id.internal, bytes.data(), sizeof id.internal);
  ncclComm_t comm = nullptr;
  on_first_gpu([&] {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking ? 1 : 0;
    ncclResult_t status = ncclCommInitRankConfig(&comm, ranks.size(), id, ranks.rank(), &config);
    while (status == ncclInProgress) EXPECT(ncclCommGetAsyncError(comm, &status) == ncclSuccess);
    EXPECT(status == ncclSuccess);
  });
  return comm;
}

}  // namespace

void check_adoption(gpu<0> /*tag*/) {
  const communicator<gpu<0>> ranks;
  const int size = ranks.size();
  if (size == 1) return;
  for (const bool blocking : {true, false}) {
    ncclComm_t comm = callers_communicator(ranks, blocking);
    if (detail::device_for<gpu<1>>().id() != detail::device_for<gpu<0>>().id())
      EXPECT(throws([&] { adopt_communicator<gpu<1>>(comm); }, "the communicator is on cuda:"));
    const auto adopted = adopt_communicator<gpu<0>>(comm);
    const auto again = adopt_communicator<gpu<0>>(comm);
    EXPECT(adopted.rank() == ranks.rank());
    // Each is still watched while the next is in progress, through either handle.
    const auto sum =
        again.all_reduce(adopted.all_reduce(adopted.all_reduce(ones<std::int32_t, gpu<0>>({}))));
    EXPECT(to_vector(sum)[0] == size * size * size);
    synchronize<gpu<0>>();
    on_first_gpu([&] { ncclCommDestroy(comm); });
  }
}

void adopt_two_ranks() {
  ncclUniqueId id{};
  on_first_gpu([&] { EXPECT(ncclGetUniqueId(&id) == ncclSuccess); });
  const auto join = [&]<class D>(D /*tag*/, int rank) {
    ncclComm_t comm = nullptr;
    enqueue<D>([&](cudaStream_t) { EXPECT(ncclCommInitRank(&comm, 2, id, rank) == ncclSuccess); });
    return comm;
  };
  auto second = std::async(std::launch::async, join, gpu<1>{}, 1);
  ncclComm_t first = join(gpu<0>{}, 0);
  adopt_communicator<gpu<0>>(first);
  EXPECT(adopt_communicator<gpu<1>>(second.get()).rank() == 1);
}
