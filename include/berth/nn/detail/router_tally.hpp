// What the routers that a thread runs report to a `router_watch`.
#pragma once

#include <berth/detail/backend/array.hpp>

#include <map>

namespace berth::detail {

struct router_tally {
  struct layer {
    array sums;  ///< [figures, experts], as `balance_kernel` has them
    i64 tokens = 0;
  };

  float loss_weight = 0;
  std::map<u64, layer> layers{};  ///< by the age of the router's weight
};

struct router_scope {
  /// A recomputed part runs twice, and its first run records no graph.
  enum class run : std::uint8_t { only, first, second };

  std::shared_ptr<router_tally> tally{};
  run under_way = run::only;

  BERTH_SHARED static router_scope& current() {
    thread_local router_scope scope;
    return scope;
  }
};

}  // namespace berth::detail
