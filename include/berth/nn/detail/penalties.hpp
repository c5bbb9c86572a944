// Sampling under a repetition penalty and bans. The function is defined in sample.inl.
#pragma once

#include <berth/nn/detail/erased.hpp>

namespace berth::detail {

/// The arrays are int32, on the logits' device, and padded with -1 on the left.
struct penalties {
  array history{};  ///< [sequences, capacity]: each one's tokens, and room for new ones
  i64 end = 0;      ///< the columns of `history` that are filled
  array banned{};   ///< [runs, width]: a run's last token cannot follow its others
  i64 bans = 0;     ///< so many of the first runs apply
  float repetition = 1;
  i64 ngram = 0;  ///< no run of so many tokens comes twice; 0 for no limit
};

/// As `sample_into`, for float32 logits. It also appends the tokens to the history. The
/// log-probabilities are those of the logits without any penalty. Does not wait.
void sample_penalized(const sampled_arrays& out, const array& logits, const array& keys, i64 step,
                      float softcap, const sampling_options& options, penalties& state);

}  // namespace berth::detail
