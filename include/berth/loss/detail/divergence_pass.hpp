// The divergence's kernel for one chunk of a fused loss.
#pragma once

#include <berth/detail/backend/kernels/divergence.hpp>
#include <berth/loss/detail/tokens.hpp>

namespace berth::detail {

/// `z` and `teacher_z` are the logits of the rows from `first_row` on. With `differentiates`, the
/// gradient overwrites `z`.
BERTH_LAZY inline divergence_kernel divergence_pass(const loss_tokens& tokens, const array& z,
                                                    const array& teacher_z, i64 first_row,
                                                    bool differentiates, const array& upstream) {
  const teacher_side& teacher = *tokens.teacher();
  row_pass_kernel hard = tokens.pass(z, first_row, {differentiates ? z : array{}}, upstream);
  hard.table.vocabulary = z.extents[1];
  const auto tempered = [&](logit_transform transform) {
    row_pass_kernel pass = hard;
    pass.transform = {transform.scale / teacher.temperature,
                      transform.softcap / teacher.temperature};
    return pass;
  };
  divergence_kernel kernel{tempered(hard.transform), tempered({1, teacher.softcap}), hard,
                           teacher.beta, teacher.cross_entropy_share};
  kernel.teacher.logits = teacher_z.read_rows();
  kernel.teacher.bias = (*teacher.bias).read();
  return kernel;
}

}  // namespace berth::detail
