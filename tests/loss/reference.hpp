// The losses in float64, straight from their definitions and with none of berth's code.
#pragma once

#include <algorithm>
#include <numeric>

#include "harness.hpp"

namespace testing {

inline loss_result reference_loss(const loss_case& c) {
  using berth::reduction;
  const auto tokens = static_cast<std::size_t>(c.batch * c.length);
  const auto length = static_cast<std::size_t>(c.length);
  const auto classes = static_cast<std::size_t>(c.vocabulary);
  const auto depth = static_cast<std::size_t>(c.depth);
  const auto at = [](const numbers& values, std::size_t i) {
    return values.empty() ? 1 : values[i];
  };
  const auto label_of = [&](std::size_t t) {
    return !c.shift ? c.labels[t] : (t + 1) % length == 0 ? c.ignore_index : c.labels[t + 1];
  };

  loss_result out;
  double weights = 0;
  for (std::size_t t = 0; t < tokens; ++t) {
    if (label_of(t) == c.ignore_index) continue;
    ++out.counted;
    weights += at(c.class_weight, static_cast<std::size_t>(label_of(t)));
  }
  const bool mean = c.reduction == reduction::mean;
  const double z_divisor = mean ? static_cast<double>(c.n_items.value_or(out.counted)) : 1;
  const double divisor = mean && !c.n_items ? weights : z_divisor;

  out.loss.resize(tokens);
  out.d_input.resize(c.input.size());
  out.d_weight.resize(c.weight.size());
  out.d_bias.resize(c.bias.size());
  numbers z(classes);
  for (std::size_t t = 0; t < tokens; ++t) {
    for (std::size_t j = 0; j < classes; ++j) {
      double raw = c.fused() ? std::inner_product(&c.input[t * depth], &c.input[t * depth] + depth,
                                                  &c.weight[j * depth], 0.0)
                             : c.input[t * classes + j];
      if (!c.bias.empty()) raw += c.bias[j];
      z[j] = std::isinf(raw)  ? raw
             : c.softcap != 0 ? c.softcap * std::tanh(raw * c.logit_scale / c.softcap)
                              : raw * c.logit_scale;
    }
    const auto top = std::max_element(z.begin(), z.end());
    const double lse =
        *top + std::log(std::accumulate(z.begin(), z.end(), 0.0, [&](double sum, double x) {
          return sum + std::exp(x - *top);
        }));
    out.lse.push_back(lse);
    out.argmax.push_back(static_cast<double>(top - z.begin()));
    if (label_of(t) == c.ignore_index) continue;
    out.accuracy += top - z.begin() == label_of(t) ? 1 / static_cast<double>(out.counted) : 0;

    const double weight = at(c.token_weight, c.shift ? t + 1 : t);
    const auto target = [&](std::size_t j) {  // the smoothed, weighted target distribution
      const double own = static_cast<std::int64_t>(j) == label_of(t) ? 1 - c.smoothing : 0;
      return at(c.class_weight, j) * (own + c.smoothing / static_cast<double>(classes));
    };
    double entropy = 0;
    double mass = 0;
    for (std::size_t j = 0; j < classes; ++j) {
      if (target(j) != 0) entropy += target(j) * (lse - z[j]);
      mass += target(j);
    }
    out.loss[t] = weight * (entropy / divisor + c.z_loss * lse * lse / z_divisor);
    const double upstream = weight * at(c.upstream, c.reduction == reduction::none ? t : 0);
    for (std::size_t j = 0; j < classes; ++j) {
      if (std::isinf(z[j])) continue;
      const double p = std::exp(z[j] - lse);
      const double slope =
          c.logit_scale * (c.softcap != 0 ? 1 - z[j] * z[j] / (c.softcap * c.softcap) : 1);
      const double g = upstream * slope *
                       ((mass * p - target(j)) / divisor + 2 * c.z_loss * lse * p / z_divisor);
      if (!c.bias.empty()) out.d_bias[j] += g;
      if (!c.fused()) out.d_input[t * classes + j] = g;
      for (std::size_t k = 0; k < depth; ++k) {
        out.d_input[t * depth + k] += g * c.weight[j * depth + k];
        out.d_weight[j * depth + k] += g * c.input[t * depth + k];
      }
    }
  }
  if (c.reduction != reduction::none)
    out.loss = {std::accumulate(out.loss.begin(), out.loss.end(), 0.0)};
  return out;
}

}  // namespace testing
