// AdamW's options, and its step.
#pragma once

#include <berth/detail/backend/kernels/adamw_8bit.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/detail/table.hpp>

#include <cmath>

namespace berth {

BERTH_OUT_OF_LINE adamw::adamw(parameter_list parameters, adamw_options options)
    : optimizer("adamw", std::move(parameters), {"first_moment", "second_moment"},
                options.eight_bit),
      options_(options) {
  using detail::require;
  require(options.beta1 >= 0 && options.beta1 < 1 && options.beta2 >= 0 && options.beta2 < 1,
          "adamw: the betas ", options.beta1, " and ", options.beta2,
          " are not at least 0 and below 1");
  require(options.epsilon > 0 && options.weight_decay >= 0, "adamw: epsilon ", options.epsilon,
          " must be positive, and weight_decay ", options.weight_decay, " not negative");
  set_learning_rate(options.learning_rate);
  count_steps();
}

BERTH_OUT_OF_LINE void adamw::step_if(const detail::array& condition) {
  using namespace detail;
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const adamw_formula rule{
      narrow(options_.learning_rate),   narrow(1 - options_.learning_rate * options_.weight_decay),
      narrow(1 - options_.beta1),       narrow(1 - options_.beta2),
      narrow(std::log(options_.beta1)), narrow(std::log(options_.beta2)),
      narrow(options_.epsilon)};
  adamw_formula without_decay = rule;
  without_decay.kept = 1;
  for (const device_step& each : prepare_step(condition, options_.decay_only_matrices)) {
    map_into(each.steps, formula::add, each.steps, condition ? operand(each.condition) : 1);
    const auto update = [&](const parameter_table& table, const adamw_formula& by) {
      const auto step = [&] {
        return adamw_kernel{table.pieces(), by, each.steps.read().as<i64>(),
                            each.condition.read().as<bool>()};
      };
      launch(*each.place, step());
      if (each.levels)
        launch(*each.place, adamw_8bit_kernel{step(), each.levels.read().as<float>()});
    };
    update(each.table, rule);
    if (each.vectors) update(*each.vectors, without_decay);
  }
}

}  // namespace berth
