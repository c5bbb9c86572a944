// A host tensor is added to one on a GPU.
// devices: gpu<0> cpu<0>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/transfer.hpp>

using namespace berth;

void addition(const tensor<float, gpu<0>>& a, const tensor<float, cpu<0>>& b) {
#ifdef CORRECTED
  a + transfer<gpu<0>>(b);
#else
  a + b;
#endif
}
