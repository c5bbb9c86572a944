// Choosing the next token, on the device.
#pragma once

#include <berth/tensor/tensor.hpp>

namespace berth {

/// Applied in this order, as transformers does.
struct sampling_options {
  float temperature = 0;   ///< divides the logits; 0 takes the likeliest token
  std::int64_t top_k = 0;  ///< keeps so many of the likeliest tokens, or with 0 all
  float top_p = 1;         ///< keeps the fewest likeliest tokens that have so much probability
};

/// Both have an element for each row of the logits.
template <class D>
struct sampled_tokens {
  tensor<std::int32_t, D> tokens;
  /// From the unmodified logits, whatever the options. NaN for a row with NaN or +inf, or only
  /// -inf.
  tensor<float, D> log_probs;
};

/// Samples a token from each row of `logits`, which is [rows, vocabulary]. `keys` has a seed for
/// each row, and the sample depends on no other randomness. Ties at top-k or top-p all stay. Does
/// not wait.
template <Floating T, Device D>
sampled_tokens<D> sample_tokens(const tensor<T, D>& logits, const tensor<std::int64_t, D>& keys,
                                const sampling_options& options) {
  using detail::access;
  const auto out = sample_rows(access::of(logits).value, access::of(keys).value, options);
  return {access::make<std::int32_t, D>(out.tokens), access::make<float, D>(out.log_probs)};
}

template <class Logits, class Keys, class Fix = detail::advice<Logits, Keys>>
void sample_tokens(const Logits&, const Keys&, const sampling_options&) = delete;

namespace detail {

struct sampled_arrays {
  array tokens, log_probs;
};

BERTH_LAZY void check_sampling(const sampling_options& options);

BERTH_LAZY sampled_arrays sample_rows(const array& logits, const array& keys,
                                      const sampling_options& options);

/// All arrays are dense. The keys may be a multiple of the logits' rows: adjacent keys then share a
/// row. Each `step` gives other samples.
BERTH_LAZY void sample_into(const sampled_arrays& out, const array& logits, const array& keys,
                            i64 step, float softcap, const sampling_options& options);

/// A repetition penalty and bans. The arrays are int32, and padded with -1 on the left.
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
BERTH_LAZY void sample_penalized(const sampled_arrays& out, const array& logits, const array& keys,
                                 i64 step, float softcap, const sampling_options& options,
                                 penalties& state);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/sample.inl>
#endif
