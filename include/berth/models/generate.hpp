// Generating text with a decoder, on one device or split over several.
#pragma once

#include <berth/models/decoder.hpp>
#include <berth/models/generation_options.hpp>
#include <berth/parallel/plan.hpp>

namespace berth {

/// The completions of the first prompt, then those of the second, and so on.
///
/// A completion's samples depend only on the seed, on its prompt's key and on which sample it is. A
/// key is by default the prompt's index. Under `without_adapters` the base model generates. The
/// host waits once in every 4 to 32 tokens, and then drops the sequences that have stopped.
///
/// A completion ends at the model's context, and a prompt that leaves no room in it is refused.
template <class Family, class T, class... D>
std::vector<completion> generate(const decoder<Family, T, D...>& model, const prompt_list& prompts,
                                 const generation_options& options = {},
                                 std::span<const std::uint64_t> keys = {}) {
  return generate_with(*detail::access::of(model), prompts, options, keys);
}

/// The same for `token_row`s, which may have images. Their labels are not used.
template <class Family, class T, class... D>
std::vector<completion> generate(const decoder<Family, T, D...>& model,
                                 const std::same_as<std::vector<token_row>> auto& prompts,
                                 const generation_options& options = {},
                                 std::span<const std::uint64_t> keys = {}) {
  return generate_with(*detail::access::of(model), prompts, options, keys);
}

/// `eos_token_id` of the generation_config.json in `folder`, which is an adapter's. Without that
/// file it is the checkpoint's, or else that of config.json, and the EOS of any tokenizer in
/// `folder`.
BERTH_LAZY std::vector<std::int32_t> stop_tokens_of(const model_weights& weights,
                                                    const std::filesystem::path& folder = {});

/// The options that the same file sets, as transformers reads it. `temperature` overrides the
/// file's, and whether it samples. Throws a `file_error` that names any key with which transformers
/// would give other tokens.
BERTH_LAZY generation_options generation_defaults(const model_weights& weights,
                                                  const std::filesystem::path& folder = {},
                                                  std::optional<float> temperature = {});

/// Why `generate` would refuse a prompt of so many tokens, or nothing.
BERTH_LAZY std::string problem_with_prompt(std::int64_t tokens, const decoder_config& model,
                                           const generation_options& options);

/// The largest call of `generate`.
struct generation_workload {
  dtype type = dtype::f32;
  device_kind kind = device_kind::cpu;
  std::size_t devices = 1;
  std::vector<std::int64_t> prompts{};        ///< the lengths of all that will be given
  std::int64_t image_tokens = 0;              ///< the most that a prompt has
  std::int64_t largest_image = image_tokens;  ///< its tokens
};

/// The costs of `generate`, for `plan_split`. As with `decoder_costs`, the bytes are an upper
/// bound, and no tensor is read.
BERTH_LAZY model_cost generation_costs(const model_weights& weights, const decoder_options& model,
                                       const generation_options& options,
                                       const generation_workload& work);

namespace detail {

BERTH_LAZY void check_generation(const generation_options& options);

BERTH_LAZY std::vector<token_row> rows_of(const prompt_list& prompts);

BERTH_LAZY std::vector<completion> generate_with(const decoder_core& model,
                                                 std::span<const token_row> prompts,
                                                 const generation_options& options,
                                                 std::span<const u64> keys);
BERTH_LAZY std::vector<completion> generate_with(const decoder_core& model,
                                                 const prompt_list& prompts,
                                                 const generation_options& options,
                                                 std::span<const u64> keys);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/generate.inl>
#endif
