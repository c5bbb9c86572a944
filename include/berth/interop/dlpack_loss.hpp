// The graph-free losses on another library's DLPack tensors, stream and allocator, for bindings
// such as berth.torch. Element types and devices are run-time values, and `cuda:N` is CUDA's own
// N-th GPU, also under a launcher. Needs dlpack.h.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/interop/detail/dlpack_session.hpp>
#include <berth/loss/cross_entropy.hpp>
#include <berth/loss/detail/tokens.hpp>
#include <berth/loss/linear_divergence.hpp>

namespace berth::borrowed {

/// The caller's state for one call, which is on one device: its `stream` on a GPU, its `threads` on
/// the CPU, and `allocate(bytes)` for scratch that it frees after the call, in the stream's order.
using context = detail::caller_context;

/// With these, the fused loss is `linear_divergence`.
struct teacher_inputs {
  const DLTensor *hidden = nullptr, *weight = nullptr, *bias = nullptr;
  float softcap = 0, beta = 0, temperature = 1, cross_entropy_share = 0;
};

/// Null where absent. Without a `weight`, `input` has the logits.
struct loss_inputs {
  const DLTensor *input = nullptr, *weight = nullptr, *labels = nullptr, *bias = nullptr;
  const DLTensor *class_weight = nullptr, *token_weight = nullptr;
  const DLTensor *n_items = nullptr, *loss_scale = nullptr, *upstream = nullptr;
  teacher_inputs teacher{};
};

/// What is null is not computed.
struct loss_outputs {
  const DLTensor *loss = nullptr, *d_input = nullptr, *d_weight = nullptr, *d_bias = nullptr;
  const DLTensor *lse = nullptr, *argmax = nullptr, *accuracy = nullptr, *entropy = nullptr;
  bool accumulate_d_weight = false;
};

/// The members of `loss_options` that are not tensors. Its device type is not used.
using scalar_options = loss_options<cpu<0>>;

/// Computes on the calling thread for the CPU, and does not wait for a GPU. There a bad label makes
/// the loss NaN, and the first call after the GPU has met it throws. `operation` is kept for that
/// message, so it is a literal.
inline void run_loss(const char* operation, const loss_inputs& in, const loss_outputs& out,
                     const scalar_options& options, const context& caller) {
  using namespace detail;
  const auto floating = {dtype::f32, dtype::bf16, dtype::f16};
  const auto numbers = {dtype::f32, dtype::bf16, dtype::f16, dtype::i32, dtype::i64};
  require(in.input != nullptr && in.labels != nullptr, operation, ": it needs an input and labels");
  borrowed_session call(operation, (in.weight != nullptr ? in.weight : in.input)->device, caller);
  const array input = call.read(in.weight != nullptr ? "hidden" : "logits", in.input, floating);
  const array weight = call.read("weight", in.weight, floating);
  require(!weight || weight.type == input.type, operation, ": hidden is ", input.type,
          " and weight is ", weight.type, "; cast one of them, or use autocast");
  const array labels = call.read("labels", in.labels, {dtype::i64, dtype::i32});

  loss_settings settings(operation, options);
  settings.least_memory = true;
  settings.bias = call.read("bias", in.bias, floating);
  settings.class_weight = call.read("class_weight", in.class_weight, floating);
  settings.token_weight = call.read("token_weight", in.token_weight, floating);
  settings.n_items.stored = call.read("n_items", in.n_items, numbers);
  settings.loss_scale.stored = call.read("loss_scale", in.loss_scale, numbers);
  if (const array hidden = call.read("teacher_hidden", in.teacher.hidden, floating)) {
    const array head = call.read("teacher_weight", in.teacher.weight, {hidden.type});
    require(weight && head, operation,
            ": a divergence needs the student's weight and the teacher's");
    settings.teacher =
        teacher_of(hidden, variable(head), call.read("teacher_bias", in.teacher.bias, floating),
                   in.teacher.softcap, in.teacher);
  }
  variable lse, argmax, accuracy, entropy;
  if (out.lse != nullptr) settings.lse = &lse;
  if (out.argmax != nullptr) settings.argmax = &argmax;
  if (out.accuracy != nullptr) settings.accuracy = &accuracy;
  if (out.entropy != nullptr) settings.entropy = &entropy;

  const array loss = call.written("loss", out.loss, {dtype::f32});
  const loss_gradients gradients{
      .input = {call.written("d_input", out.d_input, {input.type})},
      .weight = {call.written("d_weight", out.d_weight, {dtype::f32, input.type}),
                 out.accumulate_d_weight},
      .bias = {call.written("d_bias", out.d_bias, {dtype::f32})},
      .upstream = call.read("upstream", in.upstream, floating)};
  if (weight)
    fused_loss_buffers(input, variable(weight), labels, loss, gradients, settings);
  else
    cross_entropy_buffers(input, labels, loss, gradients, settings);

  const auto hand_over = [&](const char* name, const DLTensor* tensor, const array& value) {
    if (tensor == nullptr) return;
    const array to = call.written(name, tensor, {value.type});
    require(to.extents == value.extents, operation, ": ", name, " has shape ", to.extents, ", not ",
            value.extents);
    assign(to, value);
  };
  hand_over("lse", out.lse, lse.value);
  hand_over("argmax", out.argmax, argmax.value);
  hand_over("accuracy", out.accuracy, accuracy.value);
  hand_over("entropy", out.entropy, entropy.value);
  call.finish();
}

/// Multiplies a dense `gradient` by float `factors`: one, or one for each row. Zeros stay zeros,
/// and a factor of 1 costs no pass over memory.
inline void scale(const DLTensor& gradient, const DLTensor& factors, const context& caller) {
  using namespace detail;
  borrowed_session call("backward", gradient.device, caller);
  const array rows = call.read("the gradient", &gradient, {dtype::f32, dtype::bf16, dtype::f16});
  const array by = call.read("upstream", &factors, {dtype::f32});
  require(rows.dense() && rows.rank() > 0 &&
              (by.elements() == 1 || by.extents == leading(rows.extents)),
          "backward: upstream of shape ", by.extents, " does not fit a dense gradient of shape ",
          rows.extents);
  scale_gradient(rows, by);
  call.finish();
}

/// The most tokens whose 16-bit dW the fused loss computes in one GEMM, and so rounds only once.
inline std::int64_t single_chunk_tokens(bool gpu) {
  return (gpu ? detail::gpu_tuning : detail::cpu_tuning).loss.trained_rows;
}

}  // namespace berth::borrowed
