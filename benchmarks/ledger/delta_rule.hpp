// Counts the gated delta rule alone, at the sizes for which FlashQLA has published its times.
#pragma once

#include <berth/nn/delta_rule.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>

#include "timed_gpu.hpp"

namespace ledger {

/// Leaves both passes in the GPU's account, and returns the seconds of the forward pass.
inline double count_delta_rule(timed_gpu& target) {
  using namespace berth;
  constexpr i64 tokens = 8192, key_heads = 16, heads = 32, size = 128;
  const auto rows = [](i64 count) { return zeros<bf16, gpu<0>>({tokens, count, size}); };
  // All five gradients are computed if any is wanted.
  const auto gate = [] { return trainable(zeros<float, gpu<0>>({tokens, heads})); };
  const auto q = rows(key_heads), k = rows(key_heads), v = rows(heads);
  const auto log_decay = gate(), beta = gate();
  const auto upstream = rows(heads);
  target.start(90);
  const auto y = gated_delta_rule(q, k, v, log_decay, beta);
  const double forward = target.counted().all.seconds;
  backward(y, upstream);
  return forward;
}

}  // namespace ledger
