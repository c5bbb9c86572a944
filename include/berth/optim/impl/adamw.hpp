// AdamW's state, and its step.
#pragma once

#include <berth/backend/copy.hpp>
#include <berth/backend/launch.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/table.hpp>

namespace berth {

BERTH_OUT_OF_LINE adamw::adamw(parameter_list parameters, adamw_options options)
    : parameters_(std::move(parameters)),
      groups_(detail::group_by_device(parameters_)),
      options_(options) {
  using namespace detail;
  require(!parameters_.empty(), "adamw: there are no trainable parameters");
  require(options.beta1 >= 0 && options.beta1 < 1 && options.beta2 >= 0 && options.beta2 < 1,
          "adamw: the betas ", options.beta1, " and ", options.beta2,
          " are not at least 0 and below 1");
  require(options.epsilon > 0 && options.weight_decay >= 0, "adamw: epsilon ", options.epsilon,
          " must be positive, and weight_decay ", options.weight_decay, " not negative");
  set_learning_rate(options.learning_rate);
  for (const parameter& each : parameters_) {
    const array& weight = access::of(each).value;
    const auto zeros = [&] { return filled(weight.place(), dtype::f32, weight.extents, 0.0F); };
    states_.push_back(
        {weight.type == dtype::f32 ? array{} : copied(weight, dtype::f32), zeros(), zeros()});
  }
  for (const device_parameters& group : groups_)
    steps_.push_back(filled(*group.place, dtype::i64, {}, 0));
}

BERTH_OUT_OF_LINE void adamw::zero_grad() {
  for (const parameter& each : parameters_) detail::forget_gradient(detail::access::of(each));
}

BERTH_OUT_OF_LINE std::multimap<std::string, detail::array> adamw::erased() const {
  std::multimap<std::string, detail::array> all;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    std::string name = parameters_[i].name();
    for (int repeat = 2; all.contains("weight." + name); ++repeat)
      name = detail::text(parameters_[i].name(), "#", repeat);
    const detail::array& weight = detail::access::of(parameters_[i]).value;
    all.emplace("weight." + name, states_[i].master ? states_[i].master : weight);
    if (states_[i].master) all.emplace("rounded." + name, weight);
    all.emplace("first_moment." + name, states_[i].first_moment);
    all.emplace("second_moment." + name, states_[i].second_moment);
  }
  for (const detail::array& count : steps_) all.emplace("steps", count);
  return all;
}

BERTH_OUT_OF_LINE void adamw::step_if(const detail::array& condition) {
  using namespace detail;
  require(!condition || condition.elements() == 1, "adamw: the condition has shape ",
          condition.extents, ", not one element");
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const adamw_formula rule{
      narrow(options_.learning_rate),   narrow(1 - options_.learning_rate * options_.weight_decay),
      narrow(1 - options_.beta1),       narrow(1 - options_.beta2),
      narrow(std::log(options_.beta1)), narrow(std::log(options_.beta2)),
      narrow(options_.epsilon)};
  // Whatever can run out of memory comes before the first update.
  std::vector<parameter_table> tables;
  std::vector<array> conditions;
  for (const device_parameters& group : groups_) {
    conditions.push_back(condition ? moved_to(*group.place, reshaped(condition, {})) : array{});
    tables.emplace_back(parameters_, group, [&](std::size_t i, array& gradient) {
      return parameter_entry{gradient.read(), access::of(parameters_[i]).value.write(),
                             states_[i].master.write(), states_[i].first_moment.write(),
                             states_[i].second_moment.write()};
    });
  }
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    map_into(steps_[g], formula::add, steps_[g], condition ? operand(conditions[g]) : 1);
    launch(*groups_[g].place, adamw_kernel{{},
                                           tables[g].pieces(),
                                           rule,
                                           steps_[g].read().as<i64>(),
                                           conditions[g].read().as<bool>()});
  }
}

}  // namespace berth
