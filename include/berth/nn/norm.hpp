// Root-mean-square normalisation.
#pragma once

#include <berth/backend/kernels/layers.hpp>
#include <berth/backend/reduce.hpp>
#include <berth/ops/transfer.hpp>

namespace berth {
namespace detail {

[[gnu::noinline]] inline variable rms_norm_variable(const variable& input, const variable& weight,
                                                    float epsilon) {
  require(input.value.rank() >= 1 && weight.value.extents == shape{input.value.extents[-1]},
          "rms_norm: a weight of shape ", weight.value.extents, " does not fit the last axis of ",
          input.value.extents);
  const array x = as_dense(input.value);
  const array w = as_dense(weight.value);
  const array y = allocate_like(x);
  const grid size{leading(x.extents).elements(), x.extents[-1], 2};
  launch(x.place(), rms_norm_kernel{{}, x.read(), w.read(), y.write(), size, epsilon});
  return record("rms_norm", y, {input.origin, weight.origin},
                [size, epsilon, kept = saved(x), gain = saved(w)](const array& gradient,
                                                                  gradient_sink& inputs) {
                  const array dy = as_dense(gradient);
                  const view values = (*kept).read();
                  const view gains = (*gain).read();
                  const array terms =
                      inputs.wants(1) ? allocate(dy.place(), dtype::f32, {size.rows, size.columns})
                                      : array{};
                  // In a residual stream this adds to the gradient that came around the block.
                  const gradient_buffer dx = inputs.wants(0) ? inputs.buffer(0) : gradient_buffer{};
                  launch(dy.place(), rms_norm_backward_kernel{{},
                                                              values,
                                                              gains,
                                                              dy.read(),
                                                              dx.data.write(),
                                                              dx.accumulate,
                                                              terms.write(),
                                                              size,
                                                              epsilon});
                  if (terms) inputs.add(1, sum_to(terms, {size.columns}));
                });
}

}  // namespace detail

/// x / sqrt(mean(x^2) + epsilon) * weight over the last axis, computed in float.
template <Floating T, Device D>
tensor<T, D> rms_normalize(const tensor<T, D>& x, const tensor<T, D>& weight,
                           float epsilon = 1e-6F) {
  using detail::access;
  return access::make<T, D>(detail::rms_norm_variable(access::of(x), access::of(weight), epsilon));
}

template <class... A, class Fix = detail::advice<A...>>
void rms_normalize(const A&...) = delete;

template <class T, class D>
struct rms_norm {
  BOOST_HANA_DEFINE_STRUCT(rms_norm, (tensor<T, D>, weight), (float, epsilon));

  tensor<T, D> operator()(const tensor<T, D>& x) const { return rms_normalize(x, weight, epsilon); }

  template <class X, class Fix = detail::advice<X, D>>
  void operator()(const X&) const = delete;
};

}  // namespace berth
