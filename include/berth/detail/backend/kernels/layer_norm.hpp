// The kernels of LayerNorm. On a CPU each reads floats in place: they need no conversion, and
// copying them into packs would take longer than the arithmetic.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/layers.hpp>

namespace berth::detail {

/// A row's statistics, saved for the backward pass.
struct row_statistics {
  float mean;
  float scale;  ///< 1 / sqrt(variance + epsilon)

  BERTH_HOST_DEVICE float normalized(float value) const { return (value - mean) * scale; }

  /// dx, from the normalized `value` and its gradient `up`. `shift` is the row's mean of `up`, and
  /// `along` its mean of `up * value`.
  BERTH_HOST_DEVICE float gradient(float up, float value, float shift, float along) const {
    return scale * (up - shift - value * along);
  }
};

/// term(0) + ... + term(count - 1), by one thread and in an order that vectorizes.
template <class Term>
BERTH_HOST_DEVICE float sum_of_terms(i64 count, Term term) {
  constexpr int width = 32;
  pack<float, width> sums{};
  i64 at = 0;
  for (; at + width <= count; at += width) {
    for (int lane = 0; lane < width; ++lane) sums[lane] += term(at + lane);
  }
  float rest = 0;
  for (; at < count; ++at) rest += term(at);
  return total(sums) + rest;
}

struct layer_norm_kernel {
  BERTH_SHARED static constexpr const char* name = "layer norm";
  static constexpr bool by_row = true;
  matrix_view x, y;
  view weight, bias;
  row_statistics* statistics;
  grid size;
  float epsilon;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 n = size.columns;
    const view in = x.row(row);
    if constexpr (Team::width == default_host_width) {
      if (in.type == dtype::f32) return on_host_floats(row);
    }
    pack<float, Team::width> sums{};
    for (i64 at = team.first(); at < n; at += team.step())
      sums = each(add_values{}, sums, team.load(in + at, n - at));
    const float mean = team.reduce(total(sums), add_values{}) / static_cast<float>(n);

    // A second pass, since the mean of the squares would cancel where the mean is large.
    pack<float, Team::width> squares{};
    for (i64 at = team.first(); at < n; at += team.step()) {
      squares =
          each([mean](float sum, float value) { return sum + (value - mean) * (value - mean); },
               squares, team.load(in + at, n - at, mean));
    }
    const row_statistics own{mean,
                             inverse_rms(team.reduce(total(squares), add_values{}), n, epsilon)};
    if (team.leader()) statistics[row] = own;
    for (i64 at = team.first(); at < n; at += team.step()) {
      team.store(
          y.row(row) + at, n - at,
          each([own](float value, float w, float b) { return own.normalized(value) * w + b; },
               team.load(in + at, n - at), team.load(weight + at, n - at),
               team.load(bias + at, n - at)));
    }
  }

 private:
  BERTH_HOST_DEVICE void on_host_floats(i64 row) const {
    const i64 n = size.columns;
    const float* in = x.row(row).as<float>();
    const float mean = sum_of_terms(n, [=](i64 at) { return in[at]; }) / static_cast<float>(n);
    const float squares =
        sum_of_terms(n, [=](i64 at) { return (in[at] - mean) * (in[at] - mean); });
    const row_statistics own{mean, inverse_rms(squares, n, epsilon)};
    statistics[row] = own;
    auto* out = y.row(row).as<float>();
    for (i64 at = 0; at < n; ++at)
      out[at] = own.normalized(in[at]) * weight.as<float>()[at] + bias.as<float>()[at];
  }
};

/// The gradient of the input.
struct layer_norm_backward_kernel {
  BERTH_SHARED static constexpr const char* name = "layer norm backward";
  static constexpr bool by_row = true;
  matrix_view x, dy, dx;
  view weight;
  const row_statistics* statistics;
  grid size;
  bool accumulate;  ///< add to dx instead of overwriting it

  struct sums {
    float plain = 0, alignment = 0;
  };

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 n = size.columns;
    if constexpr (Team::width == default_host_width) {
      if (x.first.type == dtype::f32) return on_host_floats(row);
    }
    const row_statistics own = statistics[row];
    const auto normalized = [&](i64 at) {
      return each([own](float value) { return own.normalized(value); },
                  team.load(x.row(row) + at, n - at, own.mean));
    };
    const auto weighted = [&](i64 at) {
      return each(multiply_values{}, team.load(dy.row(row) + at, n - at),
                  team.load(weight + at, n - at));
    };
    pack<float, Team::width> plain{};
    pack<float, Team::width> alignment{};
    for (i64 at = team.first(); at < n; at += team.step()) {
      const auto upstream = weighted(at);
      plain = each(add_values{}, plain, upstream);
      alignment = each([](float sum, float up, float value) { return sum + up * value; }, alignment,
                       upstream, normalized(at));
    }
    const sums all = team.reduce(sums{total(plain), total(alignment)}, [](sums a, sums b) {
      return sums{a.plain + b.plain, a.alignment + b.alignment};
    });
    const float shift = all.plain / static_cast<float>(n);
    const float along = all.alignment / static_cast<float>(n);
    for (i64 at = team.first(); at < n; at += team.step()) {
      auto g = each([=](float up, float value) { return own.gradient(up, value, shift, along); },
                    weighted(at), normalized(at));
      if (accumulate) g = each(add_values{}, g, team.load(dx.row(row) + at, n - at));
      team.store(dx.row(row) + at, n - at, g);
    }
  }

 private:
  BERTH_HOST_DEVICE void on_host_floats(i64 row) const {
    const i64 n = size.columns;
    const row_statistics own = statistics[row];
    const float* in = x.row(row).as<float>();
    const float* upstream = dy.row(row).as<float>();
    const float* w = weight.as<float>();
    const auto weighted = [=](i64 at) { return upstream[at] * w[at]; };
    const float shift = sum_of_terms(n, weighted) / static_cast<float>(n);
    const float along =
        sum_of_terms(n, [=](i64 at) { return weighted(at) * own.normalized(in[at]); }) /
        static_cast<float>(n);
    const auto gradient = [=](i64 at) {
      return own.gradient(weighted(at), own.normalized(in[at]), shift, along);
    };
    auto* out = dx.row(row).as<float>();
    if (accumulate) {
      for (i64 at = 0; at < n; ++at) out[at] += gradient(at);
    } else {
      for (i64 at = 0; at < n; ++at) out[at] = gradient(at);
    }
  }
};

/// The gradients of the weight and the bias, each summed over spans of rows.
struct layer_norm_parameters_kernel {
  BERTH_SHARED static constexpr const char* name = "layer norm parameters";
  static constexpr bool by_row = false;
  static constexpr int host_width = 256;
  static constexpr i64 span = 16;
  matrix_view x, dy;
  matrix_view weight_terms, bias_terms;  ///< one row per span
  const row_statistics* statistics;
  i64 rows, columns;

  BERTH_HOST_DEVICE grid extent() const { return {divide_up(rows, span), columns, span}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 part, i64 column) const {
    const i64 count = columns - column;
    pack<float, Team::width> by_weight{};
    pack<float, Team::width> by_bias{};
    BERTH_NO_UNROLL
    for (i64 row = part * span; row < smaller(rows, (part + 1) * span); ++row) {
      const row_statistics own = statistics[row];
      if constexpr (Team::width == host_width) {
        if (x.first.type == dtype::f32) {
          const float* in = x.row(row).as<float>() + column;
          const float* up = dy.row(row).as<float>() + column;
          for (int lane = 0; lane < static_cast<int>(smaller<i64>(count, host_width)); ++lane) {
            by_bias[lane] += up[lane];
            by_weight[lane] += up[lane] * own.normalized(in[lane]);
          }
          continue;
        }
      }
      const auto upstream = team.load(dy.row(row) + column, count);
      by_bias = each(add_values{}, by_bias, upstream);
      by_weight =
          each([own](float sum, float up, float value) { return sum + up * own.normalized(value); },
               by_weight, upstream, team.load(x.row(row) + column, count));
    }
    team.store(weight_terms.row(part) + column, count, by_weight);
    team.store(bias_terms.row(part) + column, count, by_bias);
  }
};

}  // namespace berth::detail
