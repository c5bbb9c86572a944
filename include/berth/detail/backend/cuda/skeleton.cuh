// The generic CUDA loops for kernel structs, and their registration for `launch`.
#pragma once

#include <berth/detail/backend/cuda/launch.cuh>
#include <berth/detail/backend/cuda/typed_team.cuh>

namespace berth::detail {

/// Blocks that must fit on an SM, which sets the register budget. At 0 ptxas chooses, and may spill
/// to fit one more block. A part specializes this for a kernel where it does.
template <class Kernel>
inline constexpr int resident_blocks = Kernel::by_row ? larger(1, 512 / max_threads_of<Kernel>) : 0;

/// `T` is the type that the loop is compiled for, or void for any.
template <class T, class Kernel, class... Position>
__device__ void call_kernel(const Kernel& kernel, Position... position) {
  if constexpr (std::is_void_v<T>)
    kernel(cuda_team{}, position...);
  else
    typed_team<T>::specialized(kernel)(typed_team<T>{}, position...);
}

/// One thread per pack.
template <class Kernel, class T = void>
__global__ void __launch_bounds__(max_threads_of<Kernel>, resident_blocks<Kernel>)
    run_packs(const __grid_constant__ Kernel kernel, i64 packs_in_row, i64 packs) {
  const i64 item = i64{blockIdx.x} * blockDim.x + threadIdx.x;
  if (item >= packs) return;
  const i64 row = item < packs_in_row ? 0 : item / packs_in_row;
  call_kernel<T>(kernel, row, (item - row * packs_in_row) * cuda_team::width);
}

/// One block per row.
template <class Kernel, class T = void>
__global__ void __launch_bounds__(max_threads_of<Kernel>, resident_blocks<Kernel>)
    run_rows(const __grid_constant__ Kernel kernel, i64 first_row) {
  call_kernel<T>(kernel, first_row + blockIdx.x);
}

/// The fewest whole warps that cover `packs` in as few rounds as `most` threads need.
inline int threads_for(i64 packs, int most) {
  if (packs == 0) return warp_size;
  return static_cast<int>(round_up(divide_up(packs, divide_up(packs, most)), warp_size));
}

template <class T, class Kernel>
void run_loop(cuda_device& target, const Kernel& kernel) {
  static_assert(max_threads_of<Kernel> % warp_size == 0);
  const grid size = kernel.extent();
  const i64 packs_in_row = divide_up(size.columns, cuda_team::width);
  if constexpr (Kernel::by_row) {
    const int threads = threads_for(packs_in_row, max_threads_of<Kernel>);
    for (i64 first = 0; first < size.rows; first += max_blocks) {
      launch_kernel(target, run_rows<Kernel, T>, {smaller(max_blocks, size.rows - first), threads},
                    kernel, first);
    }
  } else {
    const i64 packs = size.rows * packs_in_row;
    const int threads = threads_for(packs, max_threads_of<Kernel>);
    launch_kernel(target, run_packs<Kernel, T>, {divide_up(packs, threads), threads}, kernel,
                  packs_in_row, packs);
  }
}

/// Queues `kernel` in the generic skeleton.
template <class Kernel>
void run_on_gpu(cuda_device& target, const Kernel& kernel) {
  if constexpr (ListsOperands<Kernel>) {
    const std::optional<dtype> type = uniform_operands::type_in(kernel);
    if (type == dtype::bf16) return run_loop<bf16>(target, kernel);
    if (type == dtype::f16) return run_loop<f16>(target, kernel);
  }
  run_loop<void>(target, kernel);
}

template <class Kernel, auto Launcher>
void erased_launcher(device& any, const void* erased) {
  auto& target = static_cast<cuda_device&>(any);
  const auto& kernel = *static_cast<const Kernel*>(erased);
  if constexpr (std::is_void_v<decltype(Launcher(target, kernel))>)
    Launcher(target, kernel);
  else if (!Launcher(target, kernel))
    run_on_gpu(target, kernel);
}

/// Routes `Kernel`'s launches to `Launcher(cuda_device&, const Kernel&)`. If that returns a bool,
/// false leaves the launch to the generic skeleton.
template <class Kernel, auto Launcher>
void register_launcher() {
  backend_of(device_kind::gpu).launchers[key_of<Kernel>()] = erased_launcher<Kernel, Launcher>;
}

/// Registers kernels to run in the generic skeleton.
template <class... Kernels>
void register_kernels() {
  (register_launcher<Kernels, &run_on_gpu<Kernels>>(), ...);
}

}  // namespace berth::detail
