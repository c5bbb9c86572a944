// The token count is on the first GPU, and the fused loss on the last.
// devices: gpu<7> gpu<0>
#include <berth/loss/linear_cross_entropy.hpp>
#include <berth/ops/transfer.hpp>

using namespace berth;

void fused_n_items(const tensor<bf16, gpu<7>>& hidden, const tensor<bf16, gpu<7>>& head,
                   const tensor<std::int64_t, gpu<7>>& labels,
                   const tensor<std::int64_t, gpu<0>>& count) {
#ifdef CORRECTED
  linear_cross_entropy(hidden, head, labels, {.n_items = transfer<gpu<7>>(count)});
#else
  linear_cross_entropy(hidden, head, labels, {.n_items = count});
#endif
}
