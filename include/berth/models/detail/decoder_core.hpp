// A decoder with its types erased. Each part lives on one device, so it is compiled once, and
// `decoder` only says which device that is.
#pragma once

#include <berth/models/detail/tower_run.hpp>
#include <berth/models/model_weights.hpp>
#include <berth/parallel/pipeline.hpp>

namespace berth::detail {

/// An `any_tokens` on `place`.
erased_value tokens_on(device& place, any_tokens batch);

/// A device of a pipeline, and how a batch's tokens get there.
struct stage_site {
  device& (*place)();
  erased_value (*fetch)(const void* batch);
};

template <class Batch, class D>
erased_value fetch_tokens(const void* batch) {
  return tokens_on(device_for<D>(), erase_tokens(tokens_in(*static_cast<const Batch*>(batch))));
}

/// Consecutive blocks on one device.
struct block_run : std::enable_shared_from_this<block_run> {
  /// Loads the blocks from `first` up to `end`.
  block_run(layer_source source, const configured_family& family, i64 first, i64 end,
            bool recompute);

  sequence_context<erased_device> context_for(const any_tokens& batch) const;

  variable operator()(variable x, const sequence_context<erased_device>& context) const;
  /// One of the blocks.
  variable block(std::size_t index, const variable& x,
                 const sequence_context<erased_device>& context) const;

  device* place;
  i64 first_block;
  bool recomputes;
  std::vector<block_function> blocks;
  parameter_list parameters;
  double cost = 0;  ///< multiply-adds a token
  std::vector<double> block_costs;

  struct rope_table {
    tensor<float, erased_device> frequencies;
    float scale = 1;
    std::vector<i64> sections{};
  };
  rope_table rope, window_rope;  ///< the second is optional
};

class decoder_core : public std::enable_shared_from_this<decoder_core> {
 public:
  /// Checks everything that can be checked before the first tensor is read, and then loads.
  static std::shared_ptr<const decoder_core> load(const model_weights& weights,
                                                  const decoder_options& options, dtype type,
                                                  const std::vector<device*>& places);

  variable embed(const array& ids) const;
  /// With the features of its images.
  variable embed(const any_tokens& batch) const;
  variable final_norm(const variable& x) const;

  // Each gives `earlier` with more stages. `sites` has an entry for each device.
  stage_list with_embedding(const stage_list& earlier, std::span<const stage_site> sites) const;
  /// Its result is on the head's device.
  stage_list with_blocks(const stage_list& earlier, std::span<const stage_site> sites) const;
  stage_list with_next_token_loss(const stage_list& earlier,
                                  std::span<const stage_site> sites) const;

  double head_cost() const { return static_cast<double>(head.extents().elements()); }

  std::shared_ptr<const configured_family> family;
  std::vector<std::shared_ptr<const block_run>> runs;
  std::optional<tower_run> tower;  ///< on the first device
  weight_data head;
  bool tied = false;  ///< the head is on the first device, not on the last
  parameter_list parameters;

 private:
  variable table_;
  norm_data norm_;
  bool adapts_ends_ = false;  ///< the adapter trains the embedding or the head whole
};

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/models/detail/decoder_core.inl>
#endif
