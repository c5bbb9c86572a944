// Checking the options of sampling, and launching it.
#pragma once

#include <berth/detail/backend/kernels/penalties.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/map.hpp>
#include <berth/nn/sample.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE void check_sampling(const sampling_options& options) {
  require(options.temperature >= 0 && std::isfinite(options.temperature), "the temperature is ",
          options.temperature, ", not a positive number, or 0 for the likeliest token");
  require(options.top_k >= 0, "top-k is ", options.top_k, ", not a number of tokens, or 0 for all");
  require(options.top_p > 0 && options.top_p <= 1, "top-p is ", options.top_p,
          ", but must be above 0 and at most 1");
}

inline sample_kernel sampler_for(const sampled_arrays& out, const array& logits, const array& keys,
                                 i64 step, float softcap, const sampling_options& options) {
  const i64 rows = keys.elements(), vocabulary = logits.extents[1];
  const float temperature = options.temperature;
  return {.logits = logits.read_rows(),
          .rows = rows,
          .vocabulary = vocabulary,
          .sharing = rows / logits.extents[0],
          .keys = keys.read().as<i64>(),
          .step = static_cast<u64>(step),
          .softcap = softcap,
          .sharpness = temperature == 0 ? 0 : 1 / larger(temperature, 0x1p-100F),
          .top_k = options.top_k < vocabulary ? options.top_k : 0,
          .top_p = options.top_p,
          .tokens = out.tokens.write().as<std::int32_t>(),
          .log_probs = out.log_probs.write().as<float>()};
}

BERTH_OUT_OF_LINE void sample_into(const sampled_arrays& out, const array& logits,
                                   const array& keys, i64 step, float softcap,
                                   const sampling_options& options) {
  if (keys.elements() == 0) return;
  launch(logits.place(), sampler_for(out, logits, keys, step, softcap, options));
}

BERTH_OUT_OF_LINE void sample_penalized(const sampled_arrays& out, const array& logits,
                                        const array& keys, i64 step, float softcap,
                                        const sampling_options& options, penalties& state) {
  device& place = logits.place();
  const array scores = allocate(place, dtype::f32, {keys.elements(), logits.extents[1]});
  const array log_sum_exps = allocate(place, dtype::f32, keys.extents);
  // Each launch names its operands anew.
  const auto model = [&] { return sampler_for(out, logits, keys, step, softcap, options); };
  const auto history = [&] {
    return token_history{state.history.write().as<std::int32_t>(), state.history.extents[1],
                         state.end};
  };
  launch(place, penalize_kernel{
                    .model = model(),
                    .history = history(),
                    .penalty = state.repetition,
                    .ngram = state.ngram,
                    .banned = state.bans == 0 ? nullptr : state.banned.read().as<std::int32_t>(),
                    .bans = state.bans,
                    .ban_width = state.banned.extents[1],
                    .scores = scores.write_rows(),
                    .log_sum_exps = log_sum_exps.write().as<float>()});
  sample_into(out, scores, keys, step, 0, options);
  launch(place, record_tokens_kernel{model(), history(), log_sum_exps.read().as<float>()});
  ++state.end;
}

BERTH_OUT_OF_LINE sampled_arrays sample_rows(const array& logits, const array& keys,
                                             const sampling_options& options) {
  check_sampling(options);
  const shape& extents = logits.extents;
  require(extents.rank() == 2 && extents[1] >= 1 && extents[1] <= i64{1} << 24,
          "sample_tokens: the logits have shape ", extents,
          ", not [rows, vocabulary of 1 to 2^24]");
  require(keys.extents == shape{extents[0]}, "sample_tokens: the keys have shape ", keys.extents,
          ", not [", extents[0], "]");
  sampled_arrays out{allocate(logits.place(), dtype::i32, keys.extents),
                     allocate(logits.place(), dtype::f32, keys.extents)};
  sample_into(out, as_rows(logits), as_dense(keys), 0, 0, options);
  return out;
}

}  // namespace berth::detail
