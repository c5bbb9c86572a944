// Differentiable copies between devices.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable moving_leaves::moved(device& target, const variable& x, dtype type) {
  if (x.origin) {
    require(x.origin->leaf, operation_, ": a tensor of shape ", x.value.extents, " comes from '",
            x.origin->name, "', and is not a leaf; make it with trainable(...)");
  }
  for (const move& earlier : moves_) {
    if (is_same_tensor(earlier.from, x) && earlier.to.value.type == type) return earlier.to;
  }
  const auto copy_of = [&](const array& own) {
    return &own.place() == &target ? copied(own, own.type) : moved_to(target, own);
  };
  variable to = type == x.value.type ? copy_of(x.value) : moved_to(target, copied(x.value, type));
  if (x.origin) {
    to = make_leaf(to.value);
    if (x.origin->has_gradient()) to.origin->gradient = copy_of(x.origin->gradient);
  }
  moves_.push_back({x, to});
  return to;
}

BERTH_OUT_OF_LINE bool is_same_tensor(const variable& a, const variable& b) {
  return a && a.value.memory == b.value.memory && a.value.offset == b.value.offset &&
         a.value.extents == b.value.extents && a.value.strides == b.value.strides &&
         a.origin == b.origin;
}

BERTH_OUT_OF_LINE variable transferred(device& target, const variable& x) {
  if (x && moving_leaves::current() != nullptr)
    return moving_leaves::current()->moved(target, x, x.value.type);
  if (!x || &x.value.place() == &target) return x;
  variable moved =
      record("transfer", moved_to(target, x.value), {x.origin},
             [source = &x.value.place()](const array& gradient, gradient_sink& inputs) {
               inputs.add(0, moved_to(*source, gradient));
             });
  if (moved.origin) moved.origin->transfer = true;
  return moved;
}

BERTH_OUT_OF_LINE void transfer_into(const variable& from, const variable& to) {
  require(from.value.extents == to.value.extents, "transfer: the source has shape ",
          from.value.extents, ", but the destination has ", to.value.extents);
  require(!from.tracked(),
          "transfer: no gradient flows back from an existing tensor; detach the source, or let "
          "transfer return a new one");
  require(!to.origin || to.origin->leaf, "transfer: the destination is part of a graph; detach it");
  require_distinct_elements("transfer", to.value);
  copy_into(to.value, from.value);
}

}  // namespace berth::detail
