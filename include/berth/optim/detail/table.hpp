// Multi-tensor apply: parameters grouped by device, so that one launch covers each group.
#pragma once

#include <berth/detail/backend/kernels/optimizer.hpp>
#include <berth/nn/parameters.hpp>
#include <berth/tensor/detail/graph.hpp>

#include <optional>
#include <unordered_set>

namespace berth::detail {

/// Groups the parameters by device, in order of first appearance. Skips repeats of a tied weight.
inline std::vector<device_parameters> group_by_device(const parameter_list& parameters) {
  std::vector<device_parameters> groups;
  std::unordered_set<const node*> seen;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!seen.insert(access::of(parameters[i]).origin.get()).second) continue;
    device* place = &access::of(parameters[i]).value.place();
    auto group = std::find_if(groups.begin(), groups.end(),
                              [place](const auto& known) { return known.place == place; });
    if (group == groups.end()) group = groups.insert(group, {place, {}});
    group->members.push_back(i);
  }
  return groups;
}

/// The table of a group's parameters that have a gradient. It lives until the kernels are queued.
class parameter_table {
 public:
  /// `describe(position, gradient)` gives a parameter's entry, without its size.
  parameter_table(const parameter_list& parameters, const device_parameters& group,
                  const std::function<parameter_entry(std::size_t, array&)>& describe) {
    std::vector<parameter_entry> entries;
    for (const std::size_t i : group.members) {
      node& leaf = *access::of(parameters[i]).origin;
      array& gradient = leaf.gradient;
      if (!leaf.has_gradient() || gradient.elements() == 0) continue;
      entries.push_back(describe(i, gradient));
      entries.back().count = gradient.elements();
      entries.back().first_piece = pieces_.pieces;
      pieces_.pieces += divide_up(gradient.elements(), parameter_pieces::piece);
    }
    memory_ =
        upload(*group.place, dtype::u8, {entries.size() * sizeof(parameter_entry)}, entries.data());
    pieces_.parameters = std::ssize(entries);
  }

  i64 piece_count() const { return pieces_.pieces; }

  /// The kernel's argument. Call it just before the launch.
  parameter_pieces pieces() const {
    return {memory_.read().as<parameter_entry>(), pieces_.parameters, pieces_.pieces};
  }

 private:
  array memory_;
  parameter_pieces pieces_;
};

/// What an optimizer's kernel needs on one device.
struct device_step {
  device* place;
  parameter_table table;
  std::optional<parameter_table> vectors;  ///< if those of fewer than two axes are kept apart
  array condition;                         ///< absent if the step is taken in any case
  array steps;                             ///< absent unless they are counted
  array levels;                            ///< absent unless moments may have 8 bits
};

}  // namespace berth::detail
