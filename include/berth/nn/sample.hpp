// Choosing the next token, on the device.
#pragma once

#include <berth/nn/detail/erased.hpp>

namespace berth {

/// Applied in this order, as transformers does.
struct sampling_options {
  float temperature = 0;   ///< divides the logits; 0 takes the likeliest token
  std::int64_t top_k = 0;  ///< keeps so many of the likeliest tokens, or with 0 all
  float top_p = 1;         ///< keeps the fewest likeliest tokens that have so much probability
};

/// One of each for every row.
template <class D>
struct sampled_tokens {
  tensor<std::int32_t, D> tokens;
  /// By the logits as they are, whatever the options. NaN for a row with NaN or +inf, or only -inf.
  tensor<float, D> log_probs;
};

/// Draws a token from each row of `logits`, which is [rows, vocabulary]. `keys` has a seed for each
/// row, on which alone the draw depends. Tokens that tie at a cut all stay. Does not wait.
template <Floating T, Device D>
sampled_tokens<D> sample_tokens(const tensor<T, D>& logits, const tensor<std::int64_t, D>& keys,
                                const sampling_options& options) {
  using detail::access;
  const detail::sampled_arrays out =
      detail::sample_rows(access::of(logits).value, access::of(keys).value, options);
  return {access::make<std::int32_t, D>(out.tokens), access::make<float, D>(out.log_probs)};
}

template <class Logits, class Keys, class Fix = detail::advice<Logits, Keys>>
void sample_tokens(const Logits&, const Keys&, const sampling_options&) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/sample.inl>
#endif
