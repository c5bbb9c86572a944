// The options of the losses. docs/losses.md has their formulas.
#pragma once

#include <berth/loss/detail/option_types.hpp>

#include <optional>

namespace berth {

/// How the per-token losses are reduced.
enum class reduction : std::uint8_t { mean, sum, none };

/// How the fused loss is computed. `automatic` takes the epilogue where the GPU and options allow.
enum class loss_path : std::uint8_t { automatic, row_pass, epilogue };

/// For designated initializers, which C++ wants in this order. Tensors are on the loss's device.
/// With a `device_list` for `D`, `bias` is sharded and the others are replicated.
template <class D>
struct loss_options {
  berth::reduction reduction = reduction::mean;
  std::int64_t ignore_index = -100;
  /// Scores position t against the label at t + 1 of the labels' last axis, and ignores the last.
  bool shift = false;
  /// The mean's divisor, such as the counted tokens of all micro-batches under gradient
  /// accumulation: a host integer or a one-element tensor.
  detail::scalar_option<D> n_items{};
  float label_smoothing = 0;
  detail::tensor_option<D> class_weight{};  ///< [vocabulary]
  detail::tensor_option<D> token_weight{};  ///< shaped like the labels, and shifted with them
  float z_loss = 0;
  float logit_scale = 1;
  float softcap = 0;              ///< 0 for none
  detail::bias_option<D> bias{};  ///< [vocabulary]; may be trainable
  /// Multiplies the gradients before they are rounded, but not the loss: a number or a tensor.
  detail::scalar_option<D> loss_scale{};

  // Optional outputs: the tensor that you pass is assigned. None is differentiable.
  detail::output_option<float, D> lse{};            ///< log-sum-exp of every row, ignored or not
  detail::output_option<std::int64_t, D> argmax{};  ///< of every row; the lowest index of a tie
  detail::output_option<float, D> accuracy{};       ///< over the counted tokens
  detail::output_option<float, D> entropy{};        ///< of every row's softmax, in nats

  // The rest concerns the fused loss only.

  /// An upper bound on the labels that are not ignored, after the shift. With it, ignored tokens
  /// cost no GEMM work.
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
  /// One element, or the labels' shape without a reduction.
  detail::buffer_option<float, D> loss{};
  /// The gradient of the logits or of the hidden states. It may alias the logits.
  detail::buffer_option<T, D> d_input{};
  detail::buffer_option<float, D> d_weight{};  ///< the fused loss only
  detail::buffer_option<float, D> d_bias{};
  detail::tensor_option<D> upstream{};  ///< read: the gradient of `loss`, by default ones
  bool accumulate = false;              ///< add to all buffers instead of overwriting them
};

}  // namespace berth
