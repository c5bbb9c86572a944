// The options of the losses. docs/losses.md has their formulas.
#pragma once

#include <berth/tensor/tensor.hpp>

#include <optional>

namespace berth {

/// What becomes of the tokens' losses.
enum class reduction : std::uint8_t { mean, sum, none };

/// How the fused loss is computed. `automatic` takes the epilogue where the card and options allow.
enum class loss_path : std::uint8_t { automatic, row_pass, epilogue };

namespace detail {

/// A host number or a one-element tensor, or neither.
struct scalar_value {
  std::optional<double> host;
  variable stored;

  explicit operator bool() const { return host || stored; }
};

// An optional argument takes a tensor on `D` and no other.

template <class D>
struct scalar_option : scalar_value {
  scalar_option() = default;
  template <class Number>
    requires std::is_arithmetic_v<Number>
  scalar_option(Number value) : scalar_value{static_cast<double>(value), {}} {}
  template <class T>
  scalar_option(const tensor<T, D>& value) : scalar_value{{}, access::of(value)} {}
  template <class T, class Other, class Fix = advice<D, Other>>
  scalar_option(const tensor<T, Other>&) = delete;
};

template <class D>
struct tensor_option {
  tensor_option() = default;
  template <Floating T>
  tensor_option(const tensor<T, D>& value) : data(access::raw(value)) {}
  template <class T, class Other, class Fix = advice_unless<Floating<T>, D, tensor<T, Other>>>
  tensor_option(const tensor<T, Other>&) = delete;

  variable data;
};

/// Refers to the caller's tensor, which gets a new value.
template <class T, class D>
struct output_option {
  output_option() = default;
  output_option(tensor<T, D>& target) : data(&access::raw(target)) {}
  template <class U, class Other, class Fix = conversion_advice<T, D, U, Other>>
  output_option(const tensor<U, Other>&) = delete;

  variable* data = nullptr;
};

/// Shares the caller's tensor, whose elements are written.
template <class T, class D>
struct buffer_option {
  buffer_option() = default;
  buffer_option(const tensor<T, D>& target) : data(access::of(target).value) {}
  template <class U, class Other, class Fix = conversion_advice<T, D, U, Other>>
  buffer_option(const tensor<U, Other>&) = delete;

  array data;
};

}  // namespace detail

/// For designated initializers, which C++ wants in this order. Tensors are on the loss's device.
template <class D>
struct loss_options {
  berth::reduction reduction = reduction::mean;
  std::int64_t ignore_index = -100;
  /// Scores position t against the label at t + 1 of the labels' last axis, and ignores the last.
  bool shift = false;
  /// The mean's divisor, such as the counted tokens of all micro-batches: a host integer or a
  /// one-element tensor.
  detail::scalar_option<D> n_items{};
  float label_smoothing = 0;
  detail::tensor_option<D> class_weight{};  ///< [vocabulary]
  detail::tensor_option<D> token_weight{};  ///< shaped like the labels, and shifted with them
  float z_loss = 0;
  float logit_scale = 1;
  float softcap = 0;                ///< 0 for none
  detail::tensor_option<D> bias{};  ///< [vocabulary]; may be trainable
  /// Multiplies the gradients before they are rounded, but not the loss: a number or a tensor.
  detail::scalar_option<D> loss_scale{};

  // Name a tensor variable to have it assigned. None of these is differentiable.
  detail::output_option<float, D> lse{};            ///< log-sum-exp of every row, ignored or not
  detail::output_option<std::int64_t, D> argmax{};  ///< of every row; the lowest index of a tie
  detail::output_option<float, D> accuracy{};       ///< over the counted tokens

  // The rest concerns the fused loss only.

  /// At least the number of labels that count, after the shift. With it the others cost no GEMM
  /// work.
  std::optional<std::int64_t> counted_rows{};
  /// The most bytes for logits and other scratch; 0 lets berth choose.
  std::size_t workspace_bytes = 0;
  /// Lets the forward pass add a trainable head's gradient straight to `weight.grad()`, which saves
  /// a second buffer of that size. The caller promises to call `backward` on the unscaled loss.
  bool accumulate_into_grad = false;
  loss_path path = loss_path::automatic;
};

/// Where the graph-free losses write. What is left out is not computed.
template <class T, class D>
struct loss_buffers {
  detail::buffer_option<float, D>
      loss{};  ///< one element, or the labels' shape without a reduction
  detail::buffer_option<T, D>
      d_input{};  ///< by the logits, which it may be, or by the hidden states
  detail::buffer_option<float, D> d_weight{};  ///< the fused loss only
  detail::buffer_option<float, D> d_bias{};
  detail::tensor_option<D> upstream{};  ///< read: the gradient of `loss`, by default ones
  bool accumulate = false;              ///< add to all buffers instead of overwriting them
};

namespace detail {

/// For a loss's twin. The arguments are its input, its labels, and then the rest.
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
  variable *lse, *argmax, *accuracy;
  std::optional<i64> counted_rows;
  std::size_t workspace_bytes;
  bool accumulate_into_grad;
  loss_path path;
};

/// The gradients that one pass of a loss writes. Those that are absent cost nothing.
struct loss_gradients {
  gradient_buffer input{}, weight{}, bias{};
  array upstream{};  ///< one element or one a token; absent for ones
};

template <class T, class D>
loss_gradients gradients_in(const loss_buffers<T, D>& buffers) {
  return {{buffers.d_input.data, buffers.accumulate},
          {buffers.d_weight.data, buffers.accumulate},
          {buffers.d_bias.data, buffers.accumulate},
          buffers.upstream.data.value};
}

}  // namespace detail
}  // namespace berth
