// Two CUDA kernels of one's own, as a differentiable operation: log(1 + exp(x)).
#pragma once

#include <berth/ops/custom.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/enqueue.hpp>

#include <cuda_runtime.h>

static __global__ void softplus_forward(std::int64_t count, float* y, const float* x) {
  const std::int64_t at = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (at < count) y[at] = fmaxf(x[at], 0) + log1pf(expf(-fabsf(x[at])));
}

static __global__ void softplus_backward(std::int64_t count, float* dx, const float* x,
                                         const float* dy) {
  const std::int64_t at = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (at < count) dx[at] = dy[at] / (1 + expf(-x[at]));
}

// Runs `kernel` with a thread for each element of contiguous tensors, and returns its output.
template <class Kernel, berth::Gpu D, class... More>
berth::tensor<float, D> for_elements(Kernel kernel, const berth::tensor<float, D>& x,
                                     const More&... more) {
  auto out = berth::empty<float, D>(x.shape());
  // In here, D is the current GPU. A failed launch throws.
  const auto launch = [&](cudaStream_t stream, float* to, const auto*... from) {
    const cudaLaunchConfig_t shape{
        static_cast<unsigned>(x.size() / 256 + 1), 256, 0, stream, nullptr, 0};
    cudaLaunchKernelEx(&shape, kernel, x.size(), to, from...);
  };
  // The pointers come from this call, which does not compile for a tensor on another device.
  berth::enqueue<D>(launch, berth::writes(out), x, more...);
  return out;
}

template <berth::Gpu D>
berth::tensor<float, D> softplus(const berth::tensor<float, D>& input) {
  using floats = berth::tensor<float, D>;
  return berth::custom_op(
      [](const floats& x) { return for_elements(softplus_forward, x); },
      [](const floats& dy, const floats& x) { return for_elements(softplus_backward, x, dy); },
      berth::contiguous(input));
}
