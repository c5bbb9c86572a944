// `clone`, `detach` and `cast` of a whole model. They take what `transfer` takes, and leave every
// tensor on its own device.
#pragma once

#include <berth/nn/detail/model_copy.hpp>

namespace berth {

/// A copy whose trainable tensors are new leaves, as `copy.deepcopy` gives in PyTorch. Tied tensors
/// stay tied. Throws for a tensor that is computed from a trainable one.
template <detail::WholeModel Model>
Model clone(const Model& model) {
  detail::moving_leaves scope("clone");
  return detail::rebuilt<Model, detail::copy_rule<false>, Model>(model);
}

/// The same elements, of which none is trainable.
template <detail::WholeModel Model>
Model detach(const Model& model) {
  return detail::rebuilt<Model, detail::copy_rule<true>, Model>(model);
}

/// `clone`, with `To` for each element type among the model's template arguments. Tensors of a
/// fixed type, such as an adapter's, keep it.
template <Floating To, detail::WholeModel Model>
auto cast(const Model& model) {
  static_assert(detail::recast<Model, To>::possible,
                "cast cannot change this model, because its element type is fixed. Make it a "
                "template parameter: template <class T, class D>");
  detail::moving_leaves scope("cast");
  return detail::rebuilt<typename detail::recast<Model, To>::type, detail::copy_rule<false>, Model>(
      model);
}

}  // namespace berth
