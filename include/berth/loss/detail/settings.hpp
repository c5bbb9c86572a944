// The losses' arguments, with element types and devices erased.
#pragma once

#include <berth/loss/options.hpp>

#include <cmath>

namespace berth::detail {

/// The advice of a loss's deleted overload. The arguments are the input, the labels and the rest.
template <class X, class Y, class... Rest>
using loss_advice = advice_unless<!is_tensor<X> || !is_tensor<Y> ||
                                      (Floating<element_of<X>> && Index<element_of<Y>>),
                                  X, Y, Rest...>;

/// The same with a head, which has no element type if it is quantized.
template <class X, class W, class Y, class... Rest>
using head_loss_advice = advice_unless<!is_tensor<X> || !is_tensor<Y> ||
                                           (Floating<element_of<X>> && Index<element_of<Y>> &&
                                            (!is_tensor<W> || Floating<element_of<W>>)),
                                       X, W, Y, Rest...>;

/// The LM head's weight. A quantized one is dequantized by `values` for each pass, and not kept.
struct head_source {
  BERTH_LAZY head_source(const variable& plain);
  head_source(const shape& size, std::function<array()> make)
      : extents(size), values(std::move(make)) {}

  shape extents;
  std::shared_ptr<node> origin;
  std::function<array()> values;
};

/// What turns a fused loss into `linear_divergence`. With a sharded head, it has the same shard.
struct teacher_side {
  saved hidden;
  head_source head;
  saved bias;  ///< dense, and optional
  float softcap, beta, temperature, cross_entropy_share;
};

/// `Options` has `beta`, `temperature` and `cross_entropy_share`.
template <class Options>
void check_divergence(const char* name, const Options& options) {
  require(options.beta >= 0 && options.beta <= 1, name, ": beta ", options.beta,
          " is not between 0 and 1");
  require(options.temperature > 0 && std::isnormal(options.temperature), name, ": temperature ",
          options.temperature, " is not a finite number above 0");
  require(options.cross_entropy_share >= 0 && options.cross_entropy_share <= 1, name,
          ": cross_entropy_share ", options.cross_entropy_share, " is not between 0 and 1");
}

/// `loss_options` without its device.
struct loss_settings {
  template <class D>
  loss_settings(const char* name, const loss_options<D>& from)
      : operation(name),
        reduce(from.reduction),
        ignore_index(from.ignore_index),
        shift(from.shift),
        n_items(from.n_items),
        smoothing(from.label_smoothing),
        class_weight(from.class_weight.data),
        token_weight(from.token_weight.data),
        z_loss(from.z_loss),
        logit_scale(from.logit_scale),
        softcap(from.softcap),
        bias(from.bias.data),
        loss_scale(from.loss_scale),
        lse(from.lse.data),
        argmax(from.argmax.data),
        accuracy(from.accuracy.data),
        entropy(from.entropy.data),
        counted_rows(from.counted_rows),
        workspace_bytes(from.workspace_bytes),
        accumulate_into_grad(from.accumulate_into_grad),
        path(from.path) {}

  const char* operation;
  reduction reduce;
  i64 ignore_index;
  bool shift;
  scalar_value n_items;
  float smoothing;
  variable class_weight, token_weight;
  float z_loss, logit_scale, softcap;
  variable bias;
  scalar_value loss_scale;
  variable *lse, *argmax, *accuracy, *entropy;
  std::optional<i64> counted_rows;
  std::size_t workspace_bytes;
  bool accumulate_into_grad;
  loss_path path;
  /// Spends a few more launches on a smaller workspace; see `with_least_memory`.
  bool least_memory = false;
  /// Ignored tokens get an entropy of 0, so that `counted_rows` still saves their GEMMs.
  bool only_counted_entropy = false;
  std::shared_ptr<const teacher_side> teacher{};
};

/// The gradients that one pass of a loss writes. Those that are absent cost nothing.
struct loss_gradients {
  gradient_buffer input{}, weight{}, bias{};
  array upstream{};  ///< one element, or one per token; absent for ones
};

template <class T, class D>
loss_gradients gradients_in(const loss_buffers<T, D>& buffers) {
  return {{buffers.d_input.data, buffers.accumulate},
          {buffers.d_weight.data, buffers.accumulate},
          {buffers.d_bias.data, buffers.accumulate},
          buffers.upstream.data.value};
}

}  // namespace berth::detail
