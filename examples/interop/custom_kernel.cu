// Differentiates through a kernel of one's own, and hands the gradient to Thrust.
#include <berth/interop/nvtx.hpp>
#include <berth/interop/thrust.cuh>
#include <berth/ops/reduce.hpp>
#include <berth/tensor/host.hpp>

#include <thrust/scan.h>

#include <iostream>

#include "softplus.cuh"

using namespace berth;

int main() try {
  if (gpu_count() == 0) {
    std::cout << "skipped: this example needs a GPU, and there is none\n";
    return 77;
  }
  const nvtx_range range("custom kernel");  // Nsight Systems shows it under BERTH_NVTX=1
  const auto x = trainable(from_vector<float, gpu<0>>({-2, -1, 0, 1, 2}));
  backward(sum(softplus(x)));

  // With gpu<0> current, on its stream, with scratch from its pool. The host does not wait.
  const auto gradient = x.grad();
  const auto running = empty<float, gpu<0>>(x.shape());
  with_thrust<gpu<0>>([&](const auto& policy) {
    thrust::inclusive_scan(policy, policy.cbegin(gradient), policy.cend(gradient),
                           policy.begin(running));
  });
  std::cout << "gradient: " << gradient << "\nits running sum: " << running << '\n';

  // The gradient is the sigmoid, and sigmoid(x) + sigmoid(-x) = 1.
  return std::abs(to_vector(running).back() - 2.5F) < 1e-5F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
