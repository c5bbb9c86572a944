// The context of a forward pass: all that a layer needs to know beyond its arguments.
#pragma once

#include <berth/base/error.hpp>

namespace berth::detail {

class decoding_state;
class final_gemm;
struct router_tally;

/// Identifies a pipeline's micro-batch. Memory keeps the stamp that it was allocated under.
struct micro_batch_stamp {
  u64 run = 0;  ///< 0 outside a pipeline
  std::size_t index = 0;

  /// Catches a tensor that passes between stages in a captured variable. Earlier stages run ahead,
  /// so when a later stage reads that variable, it holds a later micro-batch's tensor. A tensor of
  /// an earlier micro-batch may be a cache, and is allowed.
  void check_read_by(const micro_batch_stamp& reader) const {
    if (run == 0 || run != reader.run || index <= reader.index) return;
    fail("pipeline: a stage read a tensor of micro-batch ", index, " while it ran micro-batch ",
         reader.index,
         "; return a struct of tensors from the earlier stage, instead of sharing a variable");
  }
};

/// The longest sequence and the most tokens in a job's micro-batches, or zeros. Varlen attention
/// plans are built for these bounds, so that one plan serves all micro-batches.
struct attention_bounds {
  i64 longest = 0, tokens = 0;
};

/// Activation checkpointing runs a part twice, and only the second run records a graph.
enum class checkpoint_run : std::uint8_t { none, first, second };

/// A layer's entry point reads this once, and hands it down. A scope sets a member with
/// `scoped_value`, and owns what that points to.
struct pass_context {
  bool adapters = true;  ///< whether LoRA adapters apply
  /// A pipeline's last stage is running. Backward will start from its result, with a gradient of 1.
  bool last_stage = false;
  checkpoint_run run = checkpoint_run::none;
  micro_batch_stamp micro_batch{};
  /// The most micro-batches that any rank has. With sharded weights, a pipeline that has fewer
  /// still joins the collectives of so many.
  std::size_t lockstep_micro_batches = 0;
  attention_bounds attention{};
  i64 tile_tokens =
      0;  ///< if not 0, the gated MLP and attention run in tiles beyond so many tokens
  decoding_state* decoding = nullptr;  ///< null unless the pass decodes
  router_tally* routers = nullptr;     ///< collects the routers' statistics; optional
  final_gemm* skippable = nullptr;     ///< set within a recomputed block

  /// The pass that this thread is queueing. A public layer is called as `layer(x)` from the user's
  /// own code, so the context reaches it through the thread.
  BERTH_SHARED static pass_context& current() {
    thread_local pass_context context;
    return context;
  }
};

}  // namespace berth::detail
