// Which keys a query sees, and how its scores are made.
#pragma once

#include <berth/base/detail/config.hpp>

#include <compare>

namespace berth::detail {

/// Of one row, or of several together.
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

  /// What a query sees of so many keys, if it stands at the key `position`. A row's last query
  /// stands at its last key.
  BERTH_HOST_DEVICE key_range seen_from(i64 position, i64 keys) const {
    const i64 ahead = causal ? 1 : window;
    return {window == 0 ? 0 : larger<i64>(0, position - window + 1),
            ahead == 0 ? keys : smaller(keys, position + ahead)};
  }

  auto operator<=>(const attention_rule&) const = default;
};

}  // namespace berth::detail
