// The graph-free losses on another library's DLPack tensors, stream and allocator.
//
// That library knows element types and devices only at run time, so this calls the erased layer. It
// opens devices itself because a tag would mean the rank's own GPU, and `cuda:N` here is CUDA's.
#pragma once

#include <berth/interop/dlpack.hpp>
#include <berth/loss/cross_entropy.hpp>
#include <berth/loss/linear_cross_entropy.hpp>

#include <functional>
#include <optional>
#include <string>

namespace berth::borrowed {

/// The caller's state for one call, which is on one device.
struct context {
  CUstream_st* stream = nullptr;  ///< on a GPU; all work is queued there
  int threads = 1;                ///< on the CPU
  /// Scratch memory that the caller frees after the call, in the stream's order. It may throw.
  std::function<void*(std::size_t bytes)> allocate;
};

/// Null where absent. Without a `weight`, `input` has the logits.
struct loss_inputs {
  const DLTensor *input = nullptr, *weight = nullptr, *labels = nullptr, *bias = nullptr;
  const DLTensor *class_weight = nullptr, *token_weight = nullptr;
  const DLTensor *n_items = nullptr, *loss_scale = nullptr, *upstream = nullptr;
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
void run_loss(const char* operation, const loss_inputs& in, const loss_outputs& out,
              const scalar_options& options, const context& caller);

/// Multiplies a dense `gradient` by float `factors`: one, or one for each row. Zeros stay zeros,
/// and a factor of 1 costs no pass over memory.
void scale(const DLTensor& gradient, const DLTensor& factors, const context& caller);

/// The most tokens whose 16-bit dW the fused loss computes in one GEMM, and so rounds only once.
std::int64_t single_chunk_tokens(bool gpu);

}  // namespace berth::borrowed
