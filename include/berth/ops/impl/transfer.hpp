// Moving variables, and their gradients back.
#pragma once

#include <berth/backend/copy.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/tensor/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable transferred(device& target, const variable& x) {
  if (!x || &x.value.place() == &target) return x;
  return record(transfer_name, moved_to(target, x.value), {x.origin},
                [source = &x.value.place()](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, moved_to(*source, gradient));
                });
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
