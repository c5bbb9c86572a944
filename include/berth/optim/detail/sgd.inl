// SGD's options, and its step.
#pragma once

#include <berth/detail/backend/launch.hpp>
#include <berth/optim/detail/table.hpp>
#include <berth/optim/sgd.hpp>

#include <cmath>

namespace berth {

BERTH_OUT_OF_LINE sgd::sgd(parameter_list parameters, sgd_options options)
    : optimizer("sgd", std::move(parameters),
                options.momentum > 0 ? std::vector{"momentum"} : std::vector<const char*>{}),
      options_(options) {
  using detail::require;
  require(options.momentum >= 0 && std::isfinite(options.momentum), "sgd: the momentum ",
          options.momentum, " is negative or not finite");
  require(options.weight_decay >= 0 && std::isfinite(options.weight_decay), "sgd: weight_decay ",
          options.weight_decay, " is negative or not finite");
  require(!options.nesterov || options.momentum > 0, "sgd: nesterov needs a momentum above 0");
  set_learning_rate(options.learning_rate);
}

BERTH_OUT_OF_LINE void sgd::step_if(const detail::array& condition) {
  const auto momentum = static_cast<float>(options_.momentum);
  const detail::sgd_formula rule{.rate = static_cast<float>(options_.learning_rate),
                                 .momentum = momentum,
                                 .decay = static_cast<float>(options_.weight_decay),
                                 .of_gradient = options_.nesterov ? 1.0F : 0.0F,
                                 .of_velocity = options_.nesterov ? momentum : 1.0F};
  for (const detail::device_step& each : prepare_step(condition)) {
    launch(*each.place,
           detail::sgd_kernel{each.table.pieces(), rule, each.condition.read().as<bool>()});
  }
}

}  // namespace berth
