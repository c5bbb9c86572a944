// Making an optimizer's state, listing it, and handing it to a step.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/kernels/adamw_8bit.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/optim/detail/optimizer.hpp>
#include <berth/optim/detail/table.hpp>

#include <cmath>
#include <map>
#include <set>

namespace berth::detail {

/// Two leaves over the same elements have a gradient each, and their updates would race.
inline void require_own_elements(const char* operation, const parameter_list& parameters,
                                 const device_parameters& group) {
  const auto value = [&](std::size_t i) -> const array& { return access::of(parameters[i]).value; };
  std::multimap<std::uintptr_t, std::size_t> by_address;
  for (const std::size_t i : group.members) {
    const view first = view{value(i).memory->address(), value(i).type} + value(i).offset;
    if (value(i).elements() > 0)
      by_address.emplace(reinterpret_cast<std::uintptr_t>(first.data), i);
  }
  std::uintptr_t end = 0;
  std::size_t before = 0;
  for (const auto& [address, i] : by_address) {
    require(address >= end, operation, ": '", parameters[before].name(), "' and '",
            parameters[i].name(),
            "' are two trainable tensors over the same elements; to tie them call trainable once, "
            "and otherwise clone one");
    end = address + value(i).bytes();
    before = i;
  }
}

BERTH_LAZY inline void convert_moment(const state_entry& entry, const array& floats,
                                      bool to_floats) {
  const auto coded = [&](const array& x) { return to_floats ? x.read() : x.write(); };
  launch(floats.place(), convert_moment_kernel{{coded(entry.values).template as<std::uint8_t>(),
                                                coded(entry.scales).template as<float>(),
                                                entry.levels.read().as<float>(), floats.elements()},
                                               to_floats ? floats.write() : floats.read(),
                                               to_floats});
}

BERTH_OUT_OF_LINE array state_entry::read() const {
  if (!scales) return values;
  array floats = allocate(values.place(), dtype::f32, values.extents);
  convert_moment(*this, floats, true);
  return floats;
}

BERTH_OUT_OF_LINE void state_entry::write(const array& stored) const {
  scales ? convert_moment(*this, stored, false) : assign(values, reshaped(stored, values.extents));
}

BERTH_LAZY inline array moment_levels(device& place) {
  const std::array levels{dynamic_levels(true), dynamic_levels(false)};
  return upload(place, dtype::f32, {2, 256}, levels.data());
}

BERTH_OUT_OF_LINE optimizer::optimizer(const char* name, parameter_list parameters,
                                       std::vector<const char*> moments, bool eight_bit)
    : name_(name),
      parameters_(std::move(parameters)),
      moments_(std::move(moments)),
      groups_(group_by_device(parameters_)),
      states_(parameters_.size()) {
  require(!parameters_.empty(), name_, ": there are no trainable parameters");
  for (const device_parameters& group : groups_) {
    require_own_elements(name_, parameters_, group);
    levels_.push_back(eight_bit ? moment_levels(*group.place) : array{});
    for (const std::size_t i : group.members) {
      const array& weight = access::of(parameters_[i]).value;
      const region* part = shard_of(access::of(parameters_[i]));
      const bool coded = eight_bit && (part != nullptr ? part->whole : weight.extents).elements() >=
                                          moment_block::least_parameter;
      const auto moment = [&](std::size_t which) {
        return which < moments_.size()
                   ? filled(*group.place, coded ? dtype::u8 : dtype::f32, weight.extents, 0)
                   : array{};
      };
      states_[i] = {.master = weight.type == dtype::f32 ? array{} : copied(weight, dtype::f32),
                    .first_moment = moment(0),
                    .second_moment = moment(1)};
      if (coded)
        states_[i].moment_scales = filled(*group.place, dtype::f32,
                                          {2, divide_up(weight.elements(), moment_block::size)}, 0);
    }
  }
  mark_weights_synced();
}

BERTH_OUT_OF_LINE void optimizer::sync_master_weights() const {
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const array& master = states_[i].master;
    const array& weight = access::of(parameters_[i]).value;
    // Writes to the caller's own memory are not counted.
    const bool unchanged =
        !weight.memory->borrowed() && weight.memory->version() == states_[i].weight_version;
    if (!master || unchanged) continue;
    const array agrees = copied(master, weight.type);
    map_into(agrees, formula::equal, agrees, weight);
    map_into(master, formula::select, agrees, master, weight);
  }
}

BERTH_OUT_OF_LINE void optimizer::mark_weights_synced() {
  for (std::size_t i = 0; i < states_.size(); ++i)
    states_[i].weight_version = access::of(parameters_[i]).value.memory->version();
}

BERTH_OUT_OF_LINE void optimizer::count_steps() {
  for (const device_parameters& group : groups_)
    steps_.push_back(filled(*group.place, dtype::i64, {}, 0));
}

BERTH_OUT_OF_LINE double optimizer::checked_rate(double rate) const {
  require(rate >= 0 && std::isfinite(rate), name_, ": the learning rate ", rate,
          " is negative or not finite");
  return rate;
}

BERTH_OUT_OF_LINE void optimizer::zero_grad() {
  for (const parameter& each : parameters_) forget_gradient(access::of(each));
}

BERTH_OUT_OF_LINE std::vector<device_step> optimizer::prepare_step(const array& condition,
                                                                   bool vectors_apart) {
  require(!condition || condition.elements() == 1, name_, ": the condition has shape ",
          condition.extents, ", not one element");
  sync_master_weights();
  const auto describe = [&](std::size_t i, array& gradient) {
    return parameter_entry{.gradient = gradient.read(),
                           .weight = access::of(parameters_[i]).value.write(),
                           .master = states_[i].master.write(),
                           .first_moment = states_[i].first_moment.write(),
                           .second_moment = states_[i].second_moment.write(),
                           .moment_scales = states_[i].moment_scales.write().as<float>()};
  };
  std::vector<device_step> all;
  for (const device_parameters& group : groups_) {
    array local = condition ? moved_to(*group.place, reshaped(condition, {})) : array{};
    device_parameters main{group.place, {}};
    device_parameters vectors{group.place, {}};
    for (const std::size_t i : group.members)
      (vectors_apart && parameters_[i].shape().rank() < 2 ? vectors : main).members.push_back(i);
    std::optional<parameter_table> apart;
    if (!vectors.members.empty()) apart.emplace(parameters_, vectors, describe);
    all.push_back({.place = group.place,
                   .table = parameter_table(parameters_, main, describe),
                   .vectors = std::move(apart),
                   .condition = std::move(local),
                   .steps = steps_.empty() ? array{} : steps_[all.size()],
                   .levels = levels_[all.size()]});
  }
  mark_weights_synced();
  return all;
}

BERTH_OUT_OF_LINE std::vector<state_entry> optimizer::erased() const {
  sync_master_weights();
  std::set<std::string> taken;
  std::map<const node*, std::vector<std::string>> names;
  // The parts of a sharded parameter follow each other, and have the names of the first.
  std::map<u64, const node*> first_parts;
  const auto named_after = [&](const node* leaf) {
    return leaf->part ? first_parts.emplace(leaf->part->parameter, leaf).first->second : leaf;
  };
  for (const parameter& each : parameters_) {
    if (named_after(access::of(each).origin.get()) != access::of(each).origin.get()) continue;
    std::string name = each.name();
    for (int repeat = 2; !taken.insert(name).second; ++repeat)
      name = text(each.name(), "#", repeat);
    names[access::of(each).origin.get()].push_back(std::move(name));
  }
  std::vector<state_entry> all;
  for (const device_parameters& group : groups_) {
    for (const std::size_t i : group.members) {
      const variable& weight = access::of(parameters_[i]);
      const auto add = [&](const char* part, const array& values, bool saved) {
        state_entry& entry = all.emplace_back(state_entry{{}, values, saved, weight.origin->part});
        for (const std::string& name : names[named_after(weight.origin.get())])
          entry.names.push_back(text(part, ".", name));
      };
      const parameter_state& state = states_[i];
      for (std::size_t m = 0; m < moments_.size(); ++m) {
        add(moments_[m], m == 0 ? state.first_moment : state.second_moment, true);
        if (!state.moment_scales) continue;
        all.back().scales = sliced(state.moment_scales, 0, static_cast<i64>(m), 1);
        all.back().levels = sliced(levels_[static_cast<std::size_t>(&group - groups_.data())], 0,
                                   static_cast<i64>(m), 1);
      }
      if (state.master) add("weight", state.master, true);
      add("weight", weight.value, !state.master);
    }
  }
  for (const array& count : steps_) all.push_back({{"steps"}, count, &count == steps_.data()});
  return all;
}

}  // namespace berth::detail
