// Gradient clipping by the global norm over all devices.
#pragma once

#include <berth/nn/parameters.hpp>

namespace berth {

/// Multiplies all gradients by min(1, max_norm / (norm + 1e-6)), where the norm is over every
/// device, and returns that norm on `D`. With a `loss_scale`, the gradients are first divided by
/// it. A weight that is listed twice counts once. Does not wait.
template <Device D>
tensor<float, D> clip_grad_norm(const parameter_list& parameters, float max_norm,
                                const std::type_identity_t<tensor<float, D>>& loss_scale = {}) {
  using detail::access;
  return access::make<float, D>(
      clip_gradients(detail::device_for<D>(), parameters, max_norm, access::raw(loss_scale).value));
}

namespace detail {

/// `over_ranks` sums a value on `home` over the ranks. Only parameters that are their shards need
/// it.
BERTH_LAZY array clip_gradients(device& home, const parameter_list& parameters, float max_norm,
                                const array& scale,
                                const std::function<array(const array&)>& over_ranks = {});

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/optim/detail/clip.inl>
#endif
