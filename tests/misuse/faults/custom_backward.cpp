// A custom backward returns its gradient on another GPU than its input's.
// devices: gpu<0> gpu<1>
#include <berth/ops/custom.hpp>
#include <berth/ops/transfer.hpp>

using namespace berth;

void custom_backward(const tensor<float, gpu<0>>& x) {
  using here = const tensor<float, gpu<0>>&;
  const auto forward = [](here input) { return input; };
  const auto strays = [](here gradient, here) { return transfer<gpu<1>>(gradient); };
#ifdef CORRECTED
  const auto returns = [=](here gradient, here input) {
    return transfer<gpu<0>>(strays(gradient, input));
  };
  custom_op(forward, returns, x);
#else
  custom_op(forward, strays, x);
#endif
}
