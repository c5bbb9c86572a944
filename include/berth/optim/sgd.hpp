// Stochastic gradient descent with momentum, over parameters on any devices.
#pragma once

#include <berth/optim/detail/optimizer.hpp>

namespace berth {

/// The defaults are PyTorch's.
struct sgd_options {
  double learning_rate = 1e-3;
  double momentum = 0;
  double weight_decay = 0;  ///< adds this times the weight to the gradient
  bool nesterov = false;    ///< needs a momentum
};

/// `torch.optim.SGD` without dampening. Its momentum is in float, on each parameter's device. A
/// bf16 or f16 parameter gets a float master copy, so small updates add up. A step is one kernel
/// per device, and never waits. It also has `parameters()` and `zero_grad()`.
class sgd : public detail::optimizer {
 public:
  /// A weight that is listed twice is stepped once.
  BERTH_LAZY explicit sgd(parameter_list parameters, sgd_options options = {});

  void set_learning_rate(double rate) { options_.learning_rate = checked_rate(rate); }

  /// Updates every parameter that has a gradient.
  BERTH_LAZY void step() { step_if({}); }

  /// The same where the one-element `condition` is true. Otherwise nothing changes on any device.
  template <Device D>
  void step(const tensor<bool, D>& condition) {
    step_if(detail::access::of(condition).value);
  }

  template <Tensor X,
            class Fix = detail::advice_unless<std::same_as<detail::element_of<X>, bool>, X>>
  void step(const X&) = delete;

 private:
  BERTH_LAZY void step_if(const detail::array& condition);

  sgd_options options_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/optim/detail/sgd.inl>
#endif
