// The labels are on another GPU than the logits.
// devices: gpu<1> gpu<0>
#include <berth/loss/cross_entropy.hpp>
#include <berth/ops/transfer.hpp>

using namespace berth;

void score(const tensor<bf16, gpu<1>>& logits, const tensor<std::int64_t, gpu<0>>& labels) {
#ifdef CORRECTED
  cross_entropy(logits, transfer<gpu<1>>(labels));
#else
  cross_entropy(logits, labels);
#endif
}
