// A vision tower on its device, and what images change for the blocks after it.
#pragma once

#include <berth/models/layer_loader.hpp>
#include <berth/parallel/detail/schedule.hpp>

namespace berth::detail {

class tower_run {
 public:
  /// The family must have a tower.
  BERTH_LAZY tower_run(layer_source source, const configured_family& family, bool recompute);

  /// [image tokens, hidden]. The batch must have an image.
  BERTH_LAZY variable operator()(const any_tokens& batch) const;

  /// The multiply-adds of its linear layers, divided by all of the batch's tokens.
  BERTH_LAZY pass_costs costs_for(const any_tokens& batch) const;

  parameter_list parameters;
  std::vector<loaded_tensor> loaded;

 private:
  BERTH_LAZY array pixels_of(std::span<const packed_image> images, i64 tokens) const;

  device* place_;
  dtype type_;
  i64 side_, hidden_;
  bool recomputes_;
  double cost_ = 0;  ///< multiply-adds an image token
  tower_function tower_;
  tensor<float, erased_device> gain_, offset_;  ///< of each channel
};

/// `text` with the rows of the images' tokens replaced by `features`.
BERTH_LAZY variable with_images(const variable& text, const variable& features,
                                std::span<const packed_image> images);

/// Under M-RoPE an image advances the position by less than its tokens. This is the difference.
inline i64 positions_saved_by(const image_place& place) {
  return place.tokens() - larger(place.rows, place.columns);
}

/// M-RoPE's positions, [3, tokens]: each token's time, row and column. For text they are equal. An
/// image's tokens share one time, and count their rows and columns from it.
BERTH_LAZY tensor<std::int32_t, erased_device> three_axis_positions(const any_tokens& batch);

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/models/detail/tower_run.inl>
#endif
