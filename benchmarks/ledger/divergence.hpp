// Counts linear_divergence for 8,192 tokens, where Llama-3.1-70B's head teaches Llama-3.1-8B's.
#pragma once

#include <berth/loss/linear_divergence.hpp>
#include <berth/tensor/create.hpp>

#include "timed_gpu.hpp"

namespace ledger {

/// The student's head is frozen, as with LoRA. The peak is then that of the operands and the loss.
inline void count_divergence(timed_gpu& target) {
  using namespace berth;
  using on = gpu<0>;
  constexpr i64 rows = 8192, vocabulary = 128'256;
  const auto hidden = zeros<bf16, on>({rows, 4096}), head = zeros<bf16, on>({vocabulary, 4096});
  const auto teacher = zeros<bf16, on>({rows, 8192}), theirs = zeros<bf16, on>({vocabulary, 8192});
  const auto labels = zeros<i64, on>({rows});
  const auto loss = zeros<float, on>({});
  const auto d_hidden = zeros_like(hidden);
  target.start(90);
  target.reset_peak();
  linear_divergence_into(hidden, head, teacher, theirs, labels, {.loss = loss, .d_input = d_hidden},
                         {.beta = 0.5F});
}

}  // namespace ledger
