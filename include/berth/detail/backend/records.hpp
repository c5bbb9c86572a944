// The back end behind each kind of tag. The records start with what needs no optional library. The
// optional parts (CUDA, cuDNN, oneDNN, MPI, NCCL) fill in the rest before the program's globals are
// made, so code that only names a GPU compiles and links without CUDA.
#pragma once

#include <berth/detail/backend/device.hpp>
#include <berth/detail/backend/range.hpp>

#include <array>

namespace berth::detail {

/// The `launch` of a back end whose kernels are compiled separately and registered in `launchers`.
inline void run_listed(device& target, const kernel_call& call) {
  const auto& launchers = target.backend().launchers;
  const auto found = launchers.find(call.key);
  require<device_error>(
      found != launchers.end(), "launch: the CUDA kernel '", call.name,
      "' is not in this program; link berth::cuda, or include <berth/cuda.cuh> in one .cu file");
  const profiler_range range(call.name);
  found->second(target, call.kernel);
}

/// Launches a registered kernel without instantiating its CPU loop.
template <class Kernel>
void launch_listed(device& target, const Kernel& kernel) {
  run_listed(target, {key_of<Kernel>(), Kernel::name, &kernel});
}

/// The first use of a CPU tag sets `open`, so that a program without one needs no BLAS.
inline backend cpu_record() {
  return {.tuning = cpu_tuning,
          .host_memory = true,
          .dlpack_device = 1,  // kDLCPU
          .launch = [](device& target,
                       const kernel_call& call) { call.host_loop(target, call.kernel); },
          .transport = {
              .part = "MPI (link berth::mpi, or include <berth/parallel/mpi.hpp> in one file)",
              .refuses_torchrun = "ranks on CPUs talk over MPI, which torchrun does not set up"}};
}

inline int count_without_cuda(std::string& why) {
  why =
      "this program was built without CUDA (link berth::cuda, or include <berth/cuda.cuh> in one "
      ".cu file)";
  return 0;
}

inline backend cuda_record() {
  return {.tuning = gpu_tuning,
          .dlpack_device = 2,  // kDLCUDA
          .count = count_without_cuda,
          .launch = run_listed,
          .transport = {
              .part = "NCCL (link berth::nccl, or include <berth/parallel/nccl.cuh> in one file)"}};
}

/// The record for a kind of device. A program may replace it before it first uses such a tag.
BERTH_SHARED inline backend& backend_of(device_kind kind) {
  struct by_kind {
    std::array<backend, device_kind_count> records{cpu_record(), cuda_record()};
  };
  static immortal<by_kind> all;
  return all.value.records[static_cast<std::size_t>(kind)];
}

}  // namespace berth::detail
