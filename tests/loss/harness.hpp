// Runs a loss that is described in plain numbers, on any device and in any element type.
#pragma once

#include <berth/loss/cross_entropy.hpp>
#include <berth/loss/linear_cross_entropy.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <support/test.hpp>

#include "simulated.hpp"

namespace testing {

using numbers = std::vector<double>;

/// Empty vectors are options that are not set. Without a weight, `input` holds the logits.
struct loss_case {
  std::int64_t batch = 1, length = 1, vocabulary = 1, depth = 0;
  numbers input, weight, bias, class_weight, token_weight, upstream;
  std::vector<std::int64_t> labels;
  berth::reduction reduction = berth::reduction::mean;
  std::int64_t ignore_index = -100;
  bool shift = false;
  std::optional<std::int64_t> n_items;
  double smoothing = 0, z_loss = 0, softcap = 0, logit_scale = 1;

  bool fused() const { return !weight.empty(); }
  bool fits_epilogue() const { return fused() && bias.empty() && smoothing == 0 && softcap == 0; }
};

struct loss_result {
  numbers loss, d_input, d_weight, d_bias, lse, argmax;
  double accuracy = 0;
  std::int64_t counted = 0;
};

/// Choices that must not change the result.
struct loss_route {
  berth::loss_path path = berth::loss_path::automatic;
  bool describe = false;  ///< ask for lse, argmax and accuracy
  bool frozen = false;
  bool graph_free = false;
  bool strided = false;  ///< rows that start off any vector's alignment, with gaps between them
  std::optional<std::int64_t> counted_rows{};
  std::size_t workspace_bytes = 0;
  float loss_scale = 0;
  bool as_log_probs = false;  ///< negates `token_log_probs`
};

template <class T, class D>
berth::tensor<T, D> tensor_of(const numbers& values, const berth::shape& extents,
                              bool strided = false) {
  auto dense = berth::from_vector<T, D>(values, extents);
  if (!strided) return dense;
  berth::shape margin = extents;
  margin[-1] = 1;
  const auto poison = berth::full<T, D>(margin, NAN);
  return slice(berth::concatenate(std::vector{poison, dense, poison, poison}, -1), -1, 1, -2);
}

template <class T, class D>
numbers numbers_of(const berth::tensor<T, D>& x, double divisor = 1) {
  numbers out = doubles(berth::to_vector(x));
  for (double& value : out) value /= divisor;
  return out;
}

/// Whether there are rows, and in bf16 Hopper's kernel takes them on this route.
inline bool suits_wgmma(const loss_case& c, const loss_route& route) {
  const bool epilogue = route.path == berth::loss_path::epilogue ||
                        (route.path == berth::loss_path::automatic && !route.describe);
  return epilogue && c.fits_epilogue() && c.depth % 8 == 0 && !route.strided && c.logit_scale > 0 &&
         !c.labels.empty() && route.counted_rows != 0;
}

/// The calls of a loss. Without a `weight`, the input holds the logits.
template <class T, class D>
struct loss_calls {
  using values = berth::tensor<T, D>;
  using indices = berth::tensor<std::int64_t, D>;

  virtual ~loss_calls() = default;

  virtual berth::tensor<float, D> loss(const values& input, const values& weight,
                                       const indices& labels, const berth::loss_options<D>& options,
                                       bool log_probs) const {
    if (log_probs) return token_log_probs(input, weight, labels, options);
    return weight.has_value() ? linear_cross_entropy(input, weight, labels, options)
                              : cross_entropy(input, labels, options);
  }

  virtual void into(const values& input, const values& weight, const indices& labels,
                    const berth::loss_buffers<T, D>& buffers,
                    const berth::loss_options<D>& options) const {
    if (weight.has_value())
      return linear_cross_entropy_into(input, weight, labels, buffers, options);
    cross_entropy_into(input, labels, buffers, options);
  }
};

template <class T, class D>
loss_result run_loss(const loss_case& c, const loss_route& route,
                     const loss_calls<T, D>& calls = {}) {
  using namespace berth;
  const wgmma_watch watch;
  const shape tokens{c.batch, c.length};
  const auto optional = [](const numbers& values, const shape& extents) {
    return values.empty() ? tensor<float, D>{} : tensor_of<float, D>(values, extents);
  };
  // A leaf is dense, so the strided tensor is a view of one.
  const auto leaf =
      trainable(tensor_of<T, D>(c.input, {c.batch, c.length, c.fused() ? c.depth : c.vocabulary}));
  const auto margin = zeros<T, D>({c.batch, c.length, 1});
  const auto input =
      route.strided ? slice(concatenate(std::vector{margin, leaf, margin, margin}, -1), -1, 1, -2)
                    : leaf;
  tensor<T, D> weight;
  if (c.fused()) weight = tensor_of<T, D>(c.weight, {c.vocabulary, c.depth}, route.strided);
  const bool trained = c.fused() && !route.frozen;
  if (trained && !route.graph_free) weight = trainable(weight);
  auto bias = optional(c.bias, {c.vocabulary});
  const bool with_bias = bias.has_value() && !route.frozen;
  if (with_bias) bias = trainable(bias);
  const auto labels = from_vector<std::int64_t, D>(c.labels, tokens);
  const auto upstream = optional(c.upstream, c.reduction == reduction::none ? tokens : shape{});

  loss_options<D> options{.reduction = c.reduction,
                          .ignore_index = c.ignore_index,
                          .shift = c.shift,
                          .label_smoothing = static_cast<float>(c.smoothing),
                          .class_weight = optional(c.class_weight, {c.vocabulary}),
                          .token_weight = optional(c.token_weight, tokens),
                          .z_loss = static_cast<float>(c.z_loss),
                          .logit_scale = static_cast<float>(c.logit_scale),
                          .softcap = static_cast<float>(c.softcap),
                          .bias = bias,
                          .counted_rows = route.counted_rows,
                          .workspace_bytes = route.workspace_bytes,
                          .path = route.path};
  if (c.n_items) options.n_items = *c.n_items;
  if (c.n_items && route.graph_free) options.n_items = full<std::int64_t, D>({}, *c.n_items);
  if (route.loss_scale != 0) options.loss_scale = route.loss_scale;
  tensor<float, D> lse, accuracy, loss, d_weight, d_bias, d_input;
  tensor<std::int64_t, D> argmax;
  if (route.describe) {
    options.lse = lse;
    options.argmax = argmax;
    options.accuracy = accuracy;
  }

  if (route.graph_free) {
    loss = full<float, D>(c.reduction == reduction::none ? tokens : shape{}, NAN);
    const auto written = tensor_of<T, D>(numbers(c.input.size(), NAN), leaf.shape(), route.strided);
    loss_buffers<T, D> buffers{.loss = loss, .d_input = written, .upstream = upstream};
    if (trained) buffers.d_weight = d_weight = full<float, D>(weight.shape(), NAN);
    if (with_bias) buffers.d_bias = d_bias = full<float, D>(bias.shape(), NAN);
    calls.into(input, weight, labels, buffers, options);
    d_input = cast<float>(written);
  } else {
    loss = calls.loss(input, weight, labels, options, route.as_log_probs);
    if (route.as_log_probs) loss = -loss;
    backward(loss, upstream.has_value() ? upstream : ones<float, D>(loss.shape()));
    d_input = leaf.grad();
    if (trained) d_weight = weight.grad();
    if (with_bias) d_bias = bias.grad();
  }

  const double scale = route.loss_scale != 0 ? route.loss_scale : 1;
  loss_result out;
  out.loss = numbers_of(loss);
  out.d_input = numbers_of(d_input, scale);
  if (trained) out.d_weight = numbers_of(d_weight, scale);
  if (with_bias) out.d_bias = numbers_of(d_bias, scale);
  if (route.describe) {
    out.lse = numbers_of(lse);
    out.argmax = numbers_of(argmax);
    out.accuracy = to_scalar(accuracy);
  }
  if (Gpu<D> && std::is_same_v<T, bf16> && suits_wgmma(c, route)) watch.check_that_it_ran();
  return out;
}

template <class D>
loss_result run_loss(berth::dtype type, const loss_case& c, const loss_route& route) {
  if (type == berth::dtype::f32) return run_loss<float, D>(c, route);
  return type == berth::dtype::bf16 ? run_loss<berth::bf16, D>(c, route)
                                    : run_loss<berth::f16, D>(c, route);
}

inline double largest_finite(const numbers& values) {
  double size = 0;
  for (const double x : values) size = std::isfinite(x) ? std::max(size, std::abs(x)) : size;
  return size;
}

}  // namespace testing
