// Kernels over all of a device's parameters at once.
#pragma once

#include <berth/backend/kernel.hpp>
#include <berth/math/layers.hpp>

namespace berth::detail {

/// One parameter, in a table in the device's memory. All but `weight` are float.
struct parameter_entry {
  view gradient{}, weight{}, master{}, first_moment{}, second_moment{};
  i64 count = 0;
  i64 first_piece = 0;
};

/// Each row of a kernel is one piece of one parameter.
struct parameter_pieces {
  static constexpr i64 piece = 8192;
  const parameter_entry* entries = nullptr;
  i64 parameters = 0, pieces = 0;

  BERTH_HOST_DEVICE grid extent() const { return {pieces, piece}; }

  /// Calls `f(entry, at, count)` for this thread's packs.
  template <class Team, class F>
  BERTH_HOST_DEVICE void visit(const Team& team, i64 row, F f) const {
    i64 low = 0;
    for (i64 high = parameters; high - low > 1;) {
      const i64 middle = (low + high) / 2;
      if (entries[middle].first_piece <= row)
        low = middle;
      else
        high = middle;
    }
    const parameter_entry entry = entries[low];
    const i64 first = (row - entry.first_piece) * piece;
    const i64 end = smaller(first + piece, entry.count);
    for (i64 at = first + team.first(); at < end; at += team.step()) f(entry, at, end - at);
  }
};

/// squares[piece] = the sum of (gradient / scale)^2
struct gradient_squares_kernel : row_kernel {
  static constexpr const char* name = "gradient squares";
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

struct scale_gradients_kernel : row_kernel {
  static constexpr const char* name = "scale gradients";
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

struct adamw_kernel : row_kernel {
  static constexpr const char* name = "adamw";
  parameter_pieces table;
  adamw_formula formula;
  const i64* steps;       ///< this one included
  const bool* condition;  ///< optional

  BERTH_HOST_DEVICE grid extent() const { return table.extent(); }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    if (condition != nullptr && !*condition) return;
    const adamw_formula rule = formula;
    const auto update = rule.update(static_cast<float>(*steps));
    table.visit(team, row, [&](const parameter_entry& entry, i64 at, i64 count) {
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

/// SGD as PyTorch has it.
struct sgd_formula {
  float rate, momentum, decay;
  bool nesterov;
};

/// An entry's first moment is its momentum, and may be absent.
struct sgd_kernel : row_kernel {
  static constexpr const char* name = "sgd";
  parameter_pieces table;
  sgd_formula formula;
  const bool* condition;  ///< optional

  BERTH_HOST_DEVICE grid extent() const { return table.extent(); }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    if (condition != nullptr && !*condition) return;
    const sgd_formula rule = formula;
    const auto plus = [](const auto& a, float factor, const auto& b) {
      return each([factor](float x, float y) { return x + factor * y; }, a, b);
    };
    table.visit(team, row, [&](const parameter_entry& entry, i64 at, i64 count) {
      auto weights = team.load((entry.master ? entry.master : entry.weight) + at, count);
      auto direction = team.load(entry.gradient + at, count);
      if (rule.decay != 0) direction = plus(direction, rule.decay, weights);
      if (entry.first_moment) {
        const auto velocity =
            plus(direction, rule.momentum, team.load(entry.first_moment + at, count));
        team.store(entry.first_moment + at, count, velocity);
        direction = rule.nesterov ? plus(direction, rule.momentum, velocity) : velocity;
      }
      weights = plus(weights, -rule.rate, direction);
      team.store(entry.weight + at, count, weights);
      if (entry.master) team.store(entry.master + at, count, weights);
    });
  }
};

}  // namespace berth::detail
