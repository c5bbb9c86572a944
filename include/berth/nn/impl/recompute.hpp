// The node that runs a part again.
#pragma once

#include <berth/nn/recompute.hpp>
#include <berth/tensor/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable recomputed(const std::function<variable(const variable&, bool)>& part,
                                      const variable& x) {
  if (!recording()) return part(x, false);
  std::vector<leaf_use> uses;
  const array y = [&] {
    const scoped_value noting(deferred_uses(), &uses);
    const recording_scope off(false);
    return part(x, false).value;
  }();
  // The part's own parameters need a backward pass even if its input does not.
  auto origin = std::make_shared<node>("recompute", y);
  origin->inputs = {x.origin};
  note_uses(uses, origin->inputs);
  origin->uses = std::move(uses);
  origin->backward = [part, kept = saved(x.value), adapted = adapters_on()](array gradient,
                                                                            gradient_sink& inputs) {
    const variable start = inputs.wants(0) ? make_leaf(*kept) : variable(*kept);
    std::shared_ptr<node> end;
    {
      const recording_scope on(true);
      const scoped_value as_before(adapters_on(), adapted);
      end = part(start, true).origin;
    }
    array arrived = end ? propagate(end, std::move(gradient), start.origin.get()) : array{};
    if (arrived) inputs.add(0, std::move(arrived));
  };
  return {y, std::move(origin)};
}

}  // namespace berth::detail
