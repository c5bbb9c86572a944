// Checking and queuing a collective.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/parallel/communicator.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE array rank_group::run(collective call, const array& x) const {
  require(call.root >= 0 && call.root < size(), "broadcast: the root is ", call.root,
          ", but the ranks are 0 to ", size() - 1);
  require(call.kind != collective_kind::all_reduce || x.type != dtype::boolean ||
              call.op != collective_op::sum,
          "all_reduce: bools have no sum; use max for any, min for all, or cast to an integer");
  const shape extents =
      call.kind == collective_kind::all_gather ? appended({size()}, x.extents) : x.extents;
  if (size() == 1) return reshaped(x, extents);
  require(!link->reducing, call.kind, ": gradients on ", x.place().name(),
          " are being reduced; call gradient_reducer::finish first");
  const array source = as_dense(x);
  array out = allocate(x.place(), x.type, extents);
  call.type = x.type;
  call.deadline = deadline;
  call.blocks = {{source.read().data, out.write().data, x.elements()}};
  const event done = link->start(std::move(call));
  out.memory->written_until(done);
  source.memory->read_until(done);
  // Callers use their own memory in the compute queue's order, without asking berth first.
  if (source.memory->borrowed()) x.place().wait(lane::compute, done);
  return out;
}

BERTH_OUT_OF_LINE void rank_group::barrier(device& place) const {
  if (size() > 1) run({collective_kind::barrier}, filled(place, dtype::i32, {}, 0)).read();
  place.record()->wait();
  place.throw_faults();
}

}  // namespace berth::detail
