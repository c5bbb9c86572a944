// The token count is on the first GPU, and the loss on the last.
// devices: gpu<7> gpu<0>
#include <berth/loss/cross_entropy.hpp>
#include <berth/ops/transfer.hpp>

using namespace berth;

void n_items(const tensor<bf16, gpu<7>>& logits, const tensor<std::int64_t, gpu<7>>& labels,
             const tensor<std::int64_t, gpu<0>>& count) {
#ifdef CORRECTED
  cross_entropy(logits, labels, {.n_items = transfer<gpu<7>>(count)});
#else
  cross_entropy(logits, labels, {.n_items = count});
#endif
}
