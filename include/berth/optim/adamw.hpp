// AdamW over parameters on any devices.
#pragma once

#include <berth/nn/parameters.hpp>

#include <cmath>
#include <map>

namespace berth {

/// The defaults are PyTorch's.
struct adamw_options {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
};

/// Its state is in float, beside each parameter. A bf16 or f16 parameter gets a float master copy,
/// so small updates add up. A step is one kernel a device, and never waits.
class adamw {
 public:
  explicit adamw(parameter_list parameters, adamw_options options = {});

  adamw(const adamw&) = delete;
  adamw& operator=(const adamw&) = delete;
  adamw(adamw&&) = default;
  adamw& operator=(adamw&&) = default;
  [[gnu::noinline]] ~adamw() = default;

  const parameter_list& parameters() const { return parameters_; }

  void set_learning_rate(double rate) {
    detail::require(rate >= 0 && std::isfinite(rate), "adamw: the learning rate ", rate,
                    " is negative or not finite");
    options_.learning_rate = rate;
  }

  /// Updates every parameter that has a gradient. The bias correction counts the optimizer's steps,
  /// where PyTorch's counts only those in which the parameter had a gradient.
  void step() { step_if({}); }

  /// The same where the one-element `condition` is true. Otherwise nothing changes on any device,
  /// and the step does not count.
  template <Device D>
  void step(const tensor<bool, D>& condition) {
    step_if(detail::access::of(condition).value);
  }

  /// Forgets all gradients, and frees their memory.
  void zero_grad();

 private:
  friend struct detail::access;

  struct state {
    detail::array master, first_moment, second_moment;
  };

  /// What a save must hold, by name. `steps` has a copy on each device. `weight.*` is the master
  /// copy where there is one, and `rounded.*` then the parameter itself. A parameter whose name is
  /// taken gets `#2`, `#3` and so on after it.
  std::multimap<std::string, detail::array> erased() const;

  void step_if(const detail::array& condition);

  parameter_list parameters_;
  std::vector<detail::device_parameters> groups_;
  adamw_options options_;
  std::vector<state> states_;
  std::vector<detail::array> steps_;  ///< on each device, since a skipped step is decided there
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/optim/impl/adamw.hpp>
#endif
