// Detects the tensors that a user's function captures.
#pragma once

#include <berth/detail/backend/memory_watch.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

/// A function's result, with the earlier nodes and memory that the call used.
struct watched_call {
  u64 start = next_moment();  ///< the nodes that it made have higher orders
  variable result;
  std::map<u64, std::shared_ptr<node>> nodes;  ///< of captures that need a gradient, by order
  memory_reads memory;
};

BERTH_LAZY inline watched_call call_watched(const std::function<variable()>& function) {
  watched_call call;
  const tensor_use_hook listener([&](const std::shared_ptr<node>& origin) {
    if (origin->order < call.start) call.nodes.try_emplace(origin->order, origin);
  });
  memory_watch watch;
  call.result = function();
  tensor_use_hook::notify(call.result.origin);  // it may be a captured tensor itself
  call.memory = watch.take();
  return call;
}

}  // namespace berth::detail
