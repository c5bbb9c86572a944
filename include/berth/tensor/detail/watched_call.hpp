// Noticing which tensors a caller's function uses besides those that it makes.
#pragma once

#include <berth/detail/backend/memory_watch.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

/// A call of a function, with all that it used of what existed before.
struct watched_call {
  u64 start = next_moment();  ///< the nodes that it made have higher orders
  variable result;
  std::map<u64, std::shared_ptr<node>> nodes;  ///< of what needs a gradient, by their order
  memory_reads memory;
};

inline watched_call call_watched(const std::function<variable()>& function) {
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
