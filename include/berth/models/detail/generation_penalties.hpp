// What the sampler needs on its device for the penalties and bans of `generation_options`.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/models/generation_options.hpp>
#include <berth/nn/detail/penalties.hpp>

#include <algorithm>

namespace berth::detail {

/// The length of the longest of `runs`, and at least 1.
inline i64 widest(const prompt_list& runs) {
  i64 width = 1;
  for (const auto& run : runs) width = larger(width, std::ssize(run));
  return width;
}

/// A row for each run, padded with -1 on the left, and with `room` more columns on the right.
inline array upload_runs(device& place, const prompt_list& runs, i64 room) {
  const i64 width = widest(runs);
  std::vector<std::int32_t> table(runs.size() * static_cast<std::size_t>(width + room), -1);
  auto row = table.begin();
  for (const auto& run : runs) {
    std::ranges::copy_backward(run, row + width);
    row += width + room;
  }
  return upload(place, dtype::i32, {std::ssize(runs), width + room}, table.data());
}

/// The banned runs, followed by the stop tokens if those are banned at the start.
inline prompt_list runs_to_ban(const generation_options& options, i64 vocabulary) {
  prompt_list runs = options.banned;
  for (const std::int32_t stop : options.stop_tokens) {
    if (options.min_new_tokens > 0 && stop >= 0 && stop < vocabulary) runs.push_back({stop});
  }
  return runs;
}

}  // namespace berth::detail
