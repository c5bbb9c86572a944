// The teacher's hidden states are still on the teacher's GPU.
// devices: gpu<0> gpu<1>
#include <berth/loss/linear_divergence.hpp>
#include <berth/ops/transfer.hpp>

using namespace berth;

void teacher(const tensor<bf16, gpu<0>>& hidden, const tensor<bf16, gpu<0>>& head,
             const tensor<bf16, gpu<1>>& teacher_hidden, const tensor<bf16, gpu<0>>& teacher_head,
             const tensor<std::int64_t, gpu<0>>& labels) {
#ifdef CORRECTED
  linear_divergence(hidden, head, transfer<gpu<0>>(teacher_hidden), teacher_head, labels);
#else
  linear_divergence(hidden, head, teacher_hidden, teacher_head, labels);
#endif
}
