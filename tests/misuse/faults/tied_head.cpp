// The hidden states are on another GPU than the head.
// devices: gpu<1> gpu<0>
#include <berth/loss/linear_cross_entropy.hpp>
#include <berth/ops/transfer.hpp>

using namespace berth;

void tied_head(const tensor<bf16, gpu<1>>& hidden, const tensor<bf16, gpu<0>>& head,
               const tensor<std::int64_t, gpu<0>>& labels) {
#ifdef CORRECTED
  linear_cross_entropy(transfer<gpu<0>>(hidden), head, labels);
#else
  linear_cross_entropy(hidden, head, labels);
#endif
}
