// A decoder with its types erased. Each part lives on one device, so it is compiled once, and
// `decoder` only says which device that is.
#pragma once

#include <berth/loss/detail/settings.hpp>
#include <berth/models/detail/tower_run.hpp>
#include <berth/models/model_weights.hpp>
#include <berth/nn/detail/weight_manager.hpp>
#include <berth/parallel/pipeline.hpp>

namespace berth::detail {

/// A device of a pipeline, and how a batch's tokens get there.
struct stage_site {
  device& (*place)();
  erased_value (*fetch)(const void* batch);
};

/// Whether a block's `output` has a value, and is not just its `input` passed on.
inline bool is_new(const variable& output, const variable& input) {
  const array &a = output.value, &b = input.value;
  return a && (output.origin != input.origin || a.memory != b.memory || a.offset != b.offset ||
               a.extents != b.extents || a.strides != b.strides);
}

class block_weights;
class pinned_pool;
class sharded_weights;
class streamed_weights;

/// Takes over a block's weights as soon as it is loaded. A null result leaves them resident.
using weight_keeper = std::function<std::shared_ptr<streamed_weights>(block_weights)>;

/// Consecutive blocks on one device.
struct block_run : std::enable_shared_from_this<block_run> {
  /// Loads the blocks from `first` up to `end`.
  BERTH_LAZY block_run(layer_source source, std::shared_ptr<const configured_family> configured,
                       i64 first, i64 end, bool recompute, const weight_keeper& keep = {});

  /// `batch` is on this device.
  BERTH_LAZY block_context context_for(const any_tokens& batch) const;

  /// The same without the family's own context. `is_long` marks the tokens that take LongRoPE's
  /// long frequencies.
  BERTH_LAZY block_context shared_context(const any_tokens& batch,
                                          const std::vector<bool>& is_long) const;

  /// Runs the block at `index` of `blocks`, with any activation checkpointing.
  BERTH_LAZY activations block(std::size_t index, const activations& x,
                               const block_context& context) const;

  /// The checkpointed part of `block`.
  BERTH_LAZY activations recomputed_block(std::size_t index, const activations& x,
                                          const block_context& context) const;

  /// Runs all blocks of a family that passes only the hidden states.
  BERTH_LAZY variable operator()(const variable& hidden, const any_tokens& batch) const;

  std::shared_ptr<const configured_family> family;
  device* place;
  i64 first_block;
  bool recomputes;
  offload_options offload;
  std::shared_ptr<pinned_pool> input_pool;  ///< null unless the blocks' inputs are offloaded
  std::vector<block_function> blocks;
  /// One for each block; null where the weights are resident.
  std::vector<std::shared_ptr<weight_manager>> managers;
  parameter_list parameters;
  double cost = 0;  ///< multiply-adds per token
  std::vector<double> block_costs;

  /// `rope_settings` on the device.
  struct rope_frequencies {
    const rope_settings* settings = nullptr;
    tensor<float, erased_device> usual{}, long_rope{};
  };
  rope_frequencies rope, window_rope;  ///< the second is optional
};

/// What a pipeline's last stage asks of the head. `batch` is what the stage's site fetches.
struct head_request {
  bool log_probs = false;  ///< of each label, instead of the cross-entropy
  /// The labels and the options, on the head's device.
  std::function<std::pair<tensor<std::int32_t, erased_device>, loss_options<erased_device>>(
      const void* batch)>
      operands;
  /// Makes the stage's result, from that of the head.
  std::function<variable(const variable& scored, const void* batch)> finish;
  /// Optional. It may change the settings for the head, or for each of its shards in turn.
  std::function<void(loss_settings& settings, std::size_t shard, const void* batch)> adjust{};
};

class decoder_core : public std::enable_shared_from_this<decoder_core> {
 public:
  /// Checks everything that can be checked before the first tensor is read, and then loads.
  BERTH_LAZY static std::shared_ptr<const decoder_core> load(const model_weights& weights,
                                                             const decoder_options& options,
                                                             dtype type,
                                                             const std::vector<device*>& places);

  BERTH_LAZY variable embed(const array& ids) const;
  /// The same, with the tower's features in place of the images' tokens.
  BERTH_LAZY variable embed(const any_tokens& batch) const;
  /// The head's input: the final norm, times `logit_scale`.
  BERTH_LAZY variable final_norm(const variable& x) const;

  /// The head's input for a batch that the `sites` fetch, on `head_place()`.
  BERTH_LAZY variable hidden_states(std::span<const stage_site> sites, const void* batch) const;
  BERTH_LAZY weight_data head_on(device& place) const;

  // Each returns `earlier` followed by more pipeline stages. `sites` has an entry for each device.
  BERTH_LAZY stage_list with_embedding(const stage_list& earlier,
                                       std::span<const stage_site> sites) const;
  /// Its result is on the head's device.
  BERTH_LAZY stage_list with_blocks(const stage_list& earlier,
                                    std::span<const stage_site> sites) const;
  BERTH_LAZY stage_list with_next_token_loss(const stage_list& earlier,
                                             std::span<const stage_site> sites) const;
  /// The final norm and the fused loss. `site` is on `head_place()`.
  BERTH_LAZY stage_list with_head(const stage_list& earlier, const stage_site& site,
                                  const head_request& request) const;
  /// `list`, whose last stage reads the whole head.
  BERTH_LAZY stage_list reading_head(stage_list list) const;

  /// Where the final norm is, and what the head computes arrives.
  device& head_place() const { return head.back().place(); }
  bool splits_head() const { return head.size() > 1; }
  double head_cost() const { return static_cast<double>(head[0].extents().elements()); }

  std::shared_ptr<const configured_family> family;
  std::vector<std::shared_ptr<const block_run>> runs;
  std::optional<tower_run> tower;  ///< on the first device
  embedding_function
      enter;  ///< from the embeddings to the first block's input, on the first device
  std::vector<weight_data> head;  ///< the whole, or a shard on each device
  i64 vocabulary = 0;
  bool tied = false;  ///< the head is on the first device, not on the last or on all
  parameter_list parameters;
  std::vector<std::shared_ptr<sharded_weights>> sharded;  ///< the parts that the ranks share

 private:
  /// The terms of an embedding lookup, from each shard of the table.
  BERTH_LAZY std::vector<variable> lookups(const array& ids) const;
  BERTH_LAZY variable scaled_sum(const std::vector<variable>& lookups) const;
  /// Calls `text` for the embeddings of the batch's ids.
  BERTH_LAZY variable embed(const any_tokens& batch, const std::function<variable()>& text) const;

  std::vector<weight_data> table_;  ///< the whole, or a shard on each device
  std::vector<stage_weights> embedding_weights_, enter_weights_, head_weights_;
  norm_function norm_;
  double enter_cost_ = 0;
  bool adapts_ends_ = false;  ///< the adapter trains the embedding or the head whole
};

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/models/detail/decoder_core.inl>
#endif
