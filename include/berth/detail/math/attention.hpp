// Attention masks (causal, sliding window) and score options.
#pragma once

#include <berth/base/detail/config.hpp>

#include <compare>

namespace berth::detail {

/// Queries and keys of one sequence, or their totals over several.
struct token_counts {
  i64 queries = 0, keys = 0;

  auto operator<=>(const token_counts&) const = default;
};

/// From `first` up to `end`. It is empty unless `first < end`.
struct key_range {
  i64 first = 0, end = 0;
};

struct attention_rule {
  bool causal = true;
  i64 window = 0;  ///< 0 for none
  float scale = 1;
  float softcap = 0;  ///< 0 for none

  /// The keys, out of `keys`, that the query at `position` attends to. A sequence's last query is
  /// aligned with its last key.
  BERTH_HOST_DEVICE key_range seen_from(i64 position, i64 keys) const {
    const i64 ahead = causal ? 1 : window;
    return {window == 0 ? 0 : larger<i64>(0, position - window + 1),
            ahead == 0 ? keys : smaller(keys, position + ahead)};
  }

  auto operator<=>(const attention_rule&) const = default;
};

}  // namespace berth::detail
