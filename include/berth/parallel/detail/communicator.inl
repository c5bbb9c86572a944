// Checking and queuing a collective.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/parallel/communicator.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE array rank_group::run(collective call, const array& x) const {
  require(call.root >= 0 && call.root < size(), "broadcast: the root is ", call.root,
          ", but the ranks are 0 to ", size() - 1);
  const bool scatters = call.kind == collective_kind::reduce_scatter;
  const bool in_pieces = scatters || call.kind == collective_kind::all_to_all;
  require(!in_pieces || (x.rank() >= 1 && x.extents[0] == size()), call.kind, ": the shape ",
          x.extents, " does not start with an axis of the ", size(), " ranks");
  require((!scatters && call.kind != collective_kind::all_reduce) || x.type != dtype::boolean ||
              call.op != collective_op::sum,
          call.kind, ": bools have no sum; use max for any, min for all, or cast to an integer");
  shape extents = scatters ? axes(x.extents, 1, x.rank()) : x.extents;
  if (call.kind == collective_kind::all_gather) extents = appended({size()}, extents);
  if (size() == 1) return reshaped(x, extents);
  require(!link->reducing, call.kind, ": gradients on ", x.place().name(),
          " are being reduced; call gradient_reducer::finish first");
  const array source = as_dense(x);
  array out = allocate(x.place(), x.type, extents);
  call.type = x.type;
  call.deadline = deadline;
  call.blocks = {{source.read().data, out.write().data, x.elements() / (in_pieces ? size() : 1)}};
  const event done = link->start(std::move(call));
  out.memory->written_until(done);
  source.memory->read_until(done);
  // Borrowed memory is used by its owner in compute-stream order, so that stream must wait.
  if (source.memory->borrowed()) x.place().wait(stream_kind::compute, done);
  return out;
}

BERTH_OUT_OF_LINE variable rank_group::recorded(const std::optional<collective>& forward,
                                                const std::optional<collective>& backward,
                                                const variable& x) const {
  const bool only_root =
      forward && forward->kind == collective_kind::broadcast && forward->root != rank();
  return record(to_string((forward ? forward : backward)->kind),
                forward ? run(*forward, x.value) : x.value, {x.origin},
                [ranks = *this, backward, only_root](const array& gradient, gradient_sink& inputs) {
                  const array sum = backward ? ranks.run(*backward, gradient) : gradient;
                  inputs.add(0, only_root ? filled(sum.place(), sum.type, sum.extents, 0.0F) : sum);
                });
}

BERTH_OUT_OF_LINE void rank_group::barrier(device& place) const {
  if (size() > 1)
    run({collective_kind::barrier}, filled(place, dtype::i32, {}, 0)).read_unchecked();
  place.record()->wait();
  place.throw_faults();
}

}  // namespace berth::detail
