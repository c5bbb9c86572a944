// Generation with its types erased. The functions are defined in generate.inl.
#pragma once

#include <berth/models/detail/decoder_core.hpp>
#include <berth/models/generation_options.hpp>
#include <berth/parallel/plan.hpp>

namespace berth::detail {

/// The most tokens that are queued before the host looks at them.
inline constexpr i64 longest_burst = 32;

inline i64 prompts_a_group(const generation_options& options) {
  return larger<i64>(options.batch / options.samples, 1);
}

/// The most new tokens after a prompt of this length, in a `context` that is 0 if unknown.
inline i64 room_after(i64 prompt, const generation_options& options, i64 context) {
  i64 room = options.new_tokens;
  for (const i64 limit : {options.max_length, context}) {
    if (limit > 0) room = smaller(room, larger<i64>(limit - prompt, 0));
  }
  return room;
}

void check_generation(const generation_options& options);

inline std::vector<token_row> rows_of(const prompt_list& prompts) {
  std::vector<token_row> rows;
  rows.reserve(prompts.size());
  for (const auto& ids : prompts) rows.push_back({ids, ids});
  return rows;
}

std::vector<completion> generate_with(const decoder_core& model, std::span<const token_row> prompts,
                                      const generation_options& options, std::span<const u64> keys);

}  // namespace berth::detail
