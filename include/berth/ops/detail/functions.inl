// The element-wise functions that have kernels of their own.
#pragma once

#include <berth/detail/backend/kernels/map.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/ops/functions.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

/// `x` is dense, and so is `factor` if there is one.
BERTH_LAZY inline array sine_of(const array& x, bool cosine, const array& factor = {},
                                float sign = 1) {
  array out = allocate_like(x);
  launch(x.place(), sine_kernel{.x = x.read(),
                                .out = out.write(),
                                .factor = factor.read(),
                                .count = x.elements(),
                                .cosine = cosine,
                                .sign = sign});
  return out;
}

BERTH_OUT_OF_LINE variable sine_variable(const variable& x, bool cosine) {
  const array angles = as_dense(x.value);
  return record(cosine ? "cos" : "sin", sine_of(angles, cosine), {x.origin},
                [cosine, kept = saved(angles)](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, sine_of(*kept, !cosine, as_dense(gradient), cosine ? -1.0F : 1.0F));
                });
}

BERTH_OUT_OF_LINE variable special_variable(const char* name, special which, const variable& x) {
  const auto apply = [which](const array& input, const array& gradient) {
    array out = allocate_like(input);
    launch(input.place(),
           special_kernel{which, input.read(), out.write(), gradient.read(), input.elements()});
    return out;
  };
  const array input = as_dense(x.value);
  return record(name, apply(input, {}), {x.origin},
                [apply, kept = saved(input)](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, apply(*kept, as_dense(gradient)));
                });
}

}  // namespace berth::detail
