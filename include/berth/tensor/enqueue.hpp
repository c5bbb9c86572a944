// Your own kernels, with pointers that are checked to be on the device that runs them.
#pragma once

#include <berth/tensor/detail/kernel_arguments.hpp>

#include <tuple>

namespace berth {

/// Marks a tensor that the work given to `enqueue` writes. A `backward` that needs its old values
/// then throws.
template <Element T, Device D>
detail::written<T, D> writes(const tensor<T, D>& x) {
  return {x};
}

/// Queues `work(pointers...)` on a CPU device, with a `const T*` for each tensor and a `T*` for
/// each `writes(tensor)`. Does not compile for a tensor on another device, and throws for one that
/// is not contiguous. `work` runs later, and must not call berth.
template <Cpu D, class Work, detail::KernelArgument<D> First, detail::KernelArgument<D>... Rest>
void enqueue(Work work, const First& first, const Rest&... rest) {
  const std::tuple pointers{detail::kernel_pointer(first), detail::kernel_pointer(rest)...};
  enqueue<D>([work = std::move(work), pointers]() mutable { std::apply(work, pointers); });
}

/// The same on a GPU: calls `launch(stream, pointers...)` now, with `D`'s GPU current.
template <Gpu D, class Launch, detail::KernelArgument<D> First, detail::KernelArgument<D>... Rest>
void enqueue(Launch launch, const First& first, const Rest&... rest) {
  const std::tuple pointers{detail::kernel_pointer(first), detail::kernel_pointer(rest)...};
  enqueue<D>([&](CUstream_st* stream) {
    std::apply(launch, std::tuple_cat(std::tuple{stream}, pointers));
  });
}

template <Device D, class Work, class... A, class Fix = detail::device_advice<D, A...>>
void enqueue(const Work&, const A&...) = delete;

}  // namespace berth
