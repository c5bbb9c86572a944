// Multi-tensor optimizer kernels: one launch covers all of a device's parameters.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/layers.hpp>

namespace berth::detail {

/// One parameter, in a table in the device's memory. All but `weight` and 8-bit moments are float.
struct parameter_entry {
  view gradient{}, weight{}, master{}, first_moment{}, second_moment{};
  i64 count = 0;
  i64 first_piece = 0;
  float* moment_scales = nullptr;  ///< of 8-bit moments: the first's, and then the second's
};

/// Each row of a kernel is one piece of one parameter.
struct parameter_pieces {
  static constexpr i64 piece = 8192;
  const parameter_entry* entries = nullptr;
  i64 parameters = 0, pieces = 0;

  BERTH_HOST_DEVICE grid extent() const { return {pieces, piece}; }

  BERTH_HOST_DEVICE parameter_entry entry_of(i64 row) const {
    i64 low = 0;
    for (i64 high = parameters; high - low > 1;) {
      const i64 middle = (low + high) / 2;
      if (entries[middle].first_piece <= row)
        low = middle;
      else
        high = middle;
    }
    return entries[low];
  }

  /// Calls `f(entry, at, count)` for this thread's packs.
  template <class Team, class F>
  BERTH_HOST_DEVICE void visit(const Team& team, i64 row, F f) const {
    const parameter_entry entry = entry_of(row);
    const i64 first = (row - entry.first_piece) * piece;
    const i64 end = smaller(first + piece, entry.count);
    for (i64 at = first + team.first(); at < end; at += team.step()) f(entry, at, end - at);
  }
};

/// squares[piece] = the sum of (gradient / scale)^2
struct gradient_squares_kernel {
  BERTH_SHARED static constexpr const char* name = "gradient squares";
  static constexpr bool by_row = true;
  parameter_pieces table;
  const float* scale;  ///< optional
  float* squares;

  BERTH_HOST_DEVICE grid extent() const { return table.extent(); }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const float factor = scale != nullptr ? 1 / *scale : 1;
    float sum = 0;
    table.visit(team, row, [&](const parameter_entry& entry, i64 at, i64 count) {
      const auto g = scaled(team.load(entry.gradient + at, count), factor);
      sum += dot(g, g);
    });
    sum = team.reduce(sum, add_values{});
    if (team.leader()) squares[row] = sum;
  }
};

struct scale_gradients_kernel {
  BERTH_SHARED static constexpr const char* name = "scale gradients";
  static constexpr bool by_row = true;
  parameter_pieces table;
  const float* factor;

  BERTH_HOST_DEVICE grid extent() const { return table.extent(); }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const float by = *factor;
    if (by == 1) return;
    table.visit(team, row, [&](const parameter_entry& entry, i64 at, i64 count) {
      team.store(entry.gradient + at, count, scaled(team.load(entry.gradient + at, count), by));
    });
  }
};

/// It leaves out the parameters with 8-bit moments.
struct adamw_kernel {
  BERTH_SHARED static constexpr const char* name = "adamw";
  static constexpr bool by_row = true;
  parameter_pieces table;
  adamw_formula formula;
  const i64* steps;       ///< the step count, this step included
  const bool* condition;  ///< optional

  BERTH_HOST_DEVICE grid extent() const { return table.extent(); }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    if (condition != nullptr && !*condition) return;
    const adamw_formula rule = formula;
    const auto update = rule.update(static_cast<float>(*steps));
    table.visit(team, row, [&](const parameter_entry& entry, i64 at, i64 count) {
      if (entry.moment_scales != nullptr) return;
      const auto g = team.load(entry.gradient + at, count);
      const auto first = each([rule](float m, float x) { return rule.first_moment(m, x); },
                              team.load(entry.first_moment + at, count), g);
      const auto second = each([rule](float v, float x) { return rule.second_moment(v, x); },
                               team.load(entry.second_moment + at, count), g);
      const auto weights =
          each(update, team.load((entry.master ? entry.master : entry.weight) + at, count), first,
               second);
      team.store(entry.first_moment + at, count, first);
      team.store(entry.second_moment + at, count, second);
      team.store(entry.weight + at, count, weights);
      if (entry.master) team.store(entry.master + at, count, weights);
    });
  }
};

/// SGD as PyTorch has it. A step goes along `of_gradient * gradient + of_velocity * velocity`.
struct sgd_formula {
  float rate, momentum, decay;
  float of_gradient, of_velocity;

  BERTH_HOST_DEVICE float velocity(float weight, float gradient, float before) const {
    return gradient + decay * weight + momentum * before;
  }
  BERTH_HOST_DEVICE float stepped(float weight, float gradient, float now) const {
    return weight - rate * (of_gradient * (gradient + decay * weight) + of_velocity * now);
  }
};

/// An entry's first moment is its momentum, and is absent if the formula has none.
struct sgd_kernel {
  BERTH_SHARED static constexpr const char* name = "sgd";
  static constexpr bool by_row = true;
  parameter_pieces table;
  sgd_formula formula;
  const bool* condition;  ///< optional

  BERTH_HOST_DEVICE grid extent() const { return table.extent(); }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    if (condition != nullptr && !*condition) return;
    const sgd_formula rule = formula;
    table.visit(team, row, [&](const parameter_entry& entry, i64 at, i64 count) {
      // With so little arithmetic, a CPU would spend most of its time copying packs.
      if (Team::width == default_host_width && count >= default_host_width && entry.first_moment &&
          !entry.master) {
        step_in_place(rule, entry.weight.as<float>() + at, entry.first_moment.as<float>() + at,
                      entry.gradient.as<float>() + at);
        return;
      }
      const auto g = team.load(entry.gradient + at, count);
      const auto old = team.load((entry.master ? entry.master : entry.weight) + at, count);
      const auto velocity =
          each([rule](float w, float x, float v) { return rule.velocity(w, x, v); }, old, g,
               entry.first_moment ? team.load(entry.first_moment + at, count) : g);
      const auto weights = each([rule](float w, float x, float v) { return rule.stepped(w, x, v); },
                                old, g, velocity);
      if (entry.first_moment) team.store(entry.first_moment + at, count, velocity);
      team.store(entry.weight + at, count, weights);
      if (entry.master) team.store(entry.master + at, count, weights);
    });
  }

  BERTH_HOST_DEVICE static void step_in_place(sgd_formula rule, float* __restrict weights,
                                              float* __restrict velocities,
                                              const float* __restrict gradients) {
    for (int lane = 0; lane < default_host_width; ++lane) {
      velocities[lane] = rule.velocity(weights[lane], gradients[lane], velocities[lane]);
      weights[lane] = rule.stepped(weights[lane], gradients[lane], velocities[lane]);
    }
  }
};

}  // namespace berth::detail
