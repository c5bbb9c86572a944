// Ranks on GPUs, over NCCL. One file of a program includes this; `berth::nccl` has that file.
#pragma once

#include <berth/parallel/communicator.hpp>
#include <berth/parallel/detail/nccl_session.cuh>

namespace berth {

/// A communicator over the caller's `comm`, which is on `D`'s GPU. The caller still owns it, and
/// may destroy it after `synchronize<D>()`. A non-blocking one must have finished starting, and
/// the caller's own calls on it also come only after `synchronize<D>()`. Before NCCL 2.28, two
/// ranks in one process need NCCL_P2P_DIRECT_DISABLE=1; without it, adopting the second throws.
template <Gpu D>
communicator<D> adopt_communicator(ncclComm_t comm, const rank_options& options = {}) {
  using namespace detail;
  check(options);
  connection& link =
      nccl_session::instance().adopt(static_cast<cuda_device&>(device_for<D>()), comm);
  return access::typed<communicator<D>>(rank_group{&link, options.deadline});
}

}  // namespace berth
