// AdamW over parameters on any devices.
#pragma once

#include <berth/optim/detail/optimizer.hpp>

namespace berth {

/// The defaults are PyTorch's.
struct adamw_options {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
  /// Exempts parameters of fewer than two axes from the decay. Those are the norms and the biases,
  /// which transformers' Trainer exempts. They take a second kernel per device.
  bool decay_only_matrices = false;
};

/// Fused AdamW. Its state is in float, on each parameter's device. A bf16 or f16 parameter gets a
/// float master copy, so small updates add up. A step is one kernel per device, and never waits. It
/// also has `parameters()` and `zero_grad()`.
class adamw : public detail::optimizer {
 public:
  /// A weight that is listed twice is stepped once.
  BERTH_LAZY explicit adamw(parameter_list parameters, adamw_options options = {});

  void set_learning_rate(double rate) { options_.learning_rate = checked_rate(rate); }

  /// Updates every parameter that has a gradient. The bias correction counts the optimizer's steps,
  /// where PyTorch's counts only those in which the parameter had a gradient.
  BERTH_LAZY void step() { step_if({}); }

  /// The same where the one-element `condition` is true. Otherwise nothing changes on any device,
  /// and the step does not count.
  template <Device D>
  void step(const tensor<bool, D>& condition) {
    step_if(detail::access::of(condition).value);
  }

  template <Tensor X,
            class Fix = detail::advice_unless<std::same_as<detail::element_of<X>, bool>, X>>
  void step(const X&) = delete;

 private:
  BERTH_LAZY void step_if(const detail::array& condition);

  adamw_options options_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/optim/detail/adamw.inl>
#endif
