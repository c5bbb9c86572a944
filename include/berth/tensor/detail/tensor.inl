// Checking tensors, reading their gradients, and recording autograd nodes.
#pragma once

#include <berth/tensor/detail/graph.hpp>
#include <berth/tensor/tensor.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE const variable& access::checked(const variable& x) {
  if (!x) fail("tensor: this tensor has no value; it is default-constructed or was moved from");
  return x;  // NOLINT(bugprone-return-const-ref-from-parameter): x is a tensor's member
}

BERTH_OUT_OF_LINE void require_device(const array& x, device* (*expected)()) {
  const device* place = x ? expected() : nullptr;
  if (place != nullptr && place != &x.place()) place->refuse_stray("tensor", x.place());
}

BERTH_OUT_OF_LINE void require_device(const variable& x, device* (*expected)()) {
  require_device(x.value, expected);
}

BERTH_OUT_OF_LINE array gradient_of(const variable& x) {
  require(x.origin != nullptr,
          "grad: this tensor has no gradient; make it with trainable(...) first");
  require(x.origin->leaf, "grad: only a leaf keeps its gradient, and this tensor comes from '",
          x.origin->name, "'; pass until(x) to backward, or use trainable(x)");
  return x.origin->gradient ? x.origin->gradient
                            : filled(x.value.place(), dtype::f32, x.value.extents, 0.0F);
}

BERTH_OUT_OF_LINE array writable_gradient(const variable& x) {
  static std::mutex mutex;  // several threads may read one gradient
  const std::scoped_lock lock(mutex);
  array gradient = gradient_of(x);
  if (!x.origin->gradient) {
    x.origin->gradient = gradient;
    x.origin->blank = {gradient.memory->serial(), gradient.memory->version()};
  }
  return gradient;
}

BERTH_OUT_OF_LINE void forget_gradient(const variable& x) {
  if (x.origin) x.origin->gradient = {};
}

BERTH_OUT_OF_LINE variable record(const char* name, array result,
                                  std::vector<std::shared_ptr<node>> inputs,
                                  backward_function backward) {
  const bool needed =
      std::any_of(inputs.begin(), inputs.end(), [](const auto& input) { return input != nullptr; });
  for (const auto& input : inputs) tensor_use_hook::notify(input);
  if (const result_check check = nan_hook()) check(name, result, false);
  if (!needed || !recording() || !is_floating(result.type)) return result;
  auto origin = std::make_shared<node>(name, result);
  register_uses(origin->uses, inputs);
  origin->inputs = std::move(inputs);
  origin->backward = std::move(backward);
  return {std::move(result), std::move(origin)};
}

BERTH_OUT_OF_LINE variable make_leaf(const array& value) {
  variable leaf{as_dense(value), std::make_shared<node>("leaf", value)};
  leaf.origin->leaf = true;
  return leaf;
}

}  // namespace berth::detail
