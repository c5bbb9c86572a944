// Bringing pixels to a tower, and its features to the tokens.
#pragma once

#include <berth/models/detail/tower_run.hpp>
#include <berth/nn/embedding.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/index.hpp>
#include <berth/ops/layout.hpp>

#include <numeric>

namespace berth::detail {

BERTH_OUT_OF_LINE tower_run::tower_run(layer_source source, const configured_family& family,
                                       bool recompute)
    : place_(&source.place()),
      type_(source.type()),
      side_(family.config().images.value().side),
      hidden_(family.config().hidden),
      recomputes_(recompute),
      tower_(family.make_tower(source)) {
  parameters = std::move(source.parameters);
  loaded = std::move(source.loaded);
  const image_settings& settings = family.config().images.value();
  cost_ = source.cost * static_cast<double>(settings.patches);
  std::vector<float> gain, offset;
  for (std::size_t c = 0; c < 3; ++c) {
    gain.push_back(1 / (255 * settings.deviation[c]));
    offset.push_back(-settings.mean[c] / settings.deviation[c]);
  }
  const erased_device_scope scope(*place_);
  gain_ = from_vector<float, erased_device>(gain);
  offset_ = from_vector<float, erased_device>(offset);
}

BERTH_OUT_OF_LINE pass_costs tower_run::costs_for(const any_tokens& batch) const {
  i64 image_tokens = 0;
  for (const packed_image& each : batch.images) image_tokens += each.place.tokens();
  if (image_tokens == 0) return {};
  const double forward = cost_ * static_cast<double>(image_tokens) /
                         static_cast<double>(larger<i64>(batch.ids.shape().elements(), 1));
  return parameters.empty() ? pass_costs{forward, 0} : pass_costs{forward};
}

BERTH_OUT_OF_LINE array tower_run::pixels_of(std::span<const packed_image> images,
                                             i64 tokens) const {
  auto pixels = empty<float, erased_device>({tokens, side_, side_, 3});
  i64 first = 0;
  for (const auto& [own, given] : images) {
    require(given->size == image_size{own.rows * side_, own.columns * side_},
            "decoder: an image of ", given->size.width, " x ", given->size.height,
            " pixels is not ", own.columns, " x ", own.rows, " tokens of ", side_, " a side");
    const array bytes =
        upload(*place_, dtype::u8, {own.rows, side_, own.columns, 3 * side_}, given->rgb.data());
    const array squares = sliced(access::of(pixels).value, 0, first, own.tokens());
    assign(reshaped(squares, {own.rows, own.columns, side_, 3 * side_}),
           transpose_variable(bytes, 1, 2).value);
    first += own.tokens();
  }
  pixels *= gain_;
  pixels += offset_;
  return as_type(access::of(pixels).value, type_);
}

BERTH_OUT_OF_LINE variable tower_run::operator()(const any_tokens& batch) const {
  const erased_device_scope scope(*place_);
  const recording_scope learning(recording() && !parameters.empty());
  image_context<erased_device> context{{}, {}, recomputes_ && recording()};
  std::vector<std::int32_t> in_batch;
  for (const packed_image& each : batch.images) {
    context.images.push_back({std::ssize(in_batch), each.place.rows, each.place.columns});
    for (i64 token = each.place.first_token; token < each.place.end(); ++token)
      in_batch.push_back(static_cast<std::int32_t>(token));
  }
  if (recording() && batch.dropout_keys.has_value()) {
    context.dropout_keys =
        index_select(batch.dropout_keys, 0, from_vector<std::int32_t, erased_device>(in_batch));
  }
  variable features = tower_(pixels_of(batch.images, std::ssize(in_batch)), context);
  const shape wanted{std::ssize(in_batch), hidden_};
  require(features.value.extents == wanted, "decoder: the family's tower gave shape ",
          features.value.extents, ", not ", wanted);
  return features;
}

BERTH_OUT_OF_LINE variable with_images(const variable& text, const variable& features,
                                       std::span<const packed_image> images) {
  std::vector<std::int32_t> rows(static_cast<std::size_t>(text.value.extents[0]));
  std::iota(rows.begin(), rows.end(), 0);
  auto next = static_cast<std::int32_t>(rows.size());
  for (const packed_image& each : images) {
    for (i64 token = each.place.first_token; token < each.place.end(); ++token)
      rows.at(static_cast<std::size_t>(token)) = next++;
  }
  return embed_variable(concatenate_variables({text, features}, 0),
                        upload(text.value.place(), dtype::i32, {rows.size()}, rows.data()), -1);
}

BERTH_OUT_OF_LINE tensor<std::int32_t, erased_device> three_axis_positions(
    const any_tokens& batch) {
  const i64 tokens = batch.positions.shape().elements();
  std::vector<std::int32_t> shifts(static_cast<std::size_t>(3 * tokens));
  auto next = batch.images.begin();
  i64 token = 0;
  const auto shift_next = [&](const std::array<i64, 3>& by) {
    for (std::size_t axis = 0; axis < 3; ++axis)
      shifts.at(axis * (shifts.size() / 3) + static_cast<std::size_t>(token)) =
          static_cast<std::int32_t>(by[axis]);
    ++token;
  };
  for (const i64 length : batch.lengths) {
    i64 saved = 0;
    const i64 end = token + length;
    while (token < end) {  // NOLINT(bugprone-infinite-loop): shift_next advances it
      if (next == batch.images.end() || next->place.first_token != token) {
        shift_next({-saved, -saved, -saved});
        continue;
      }
      const image_place& own = (next++)->place;
      for (i64 i = 0; i < own.tokens(); ++i)
        shift_next({-saved - i, -saved - i + i / own.columns, -saved - i + i % own.columns});
      saved += positions_saved_by(own);
    }
  }
  const erased_device_scope scope(access::of(batch.positions).value.place());
  return batch.positions + from_vector<std::int32_t, erased_device>(shifts, {3, tokens});
}

}  // namespace berth::detail
