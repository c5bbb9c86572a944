// What the parts of a decoder occupy once they are loaded, whatever is then done with them.
#pragma once

#include <berth/detail/backend/kernels/optimizer.hpp>
#include <berth/models/detail/decoder_core.hpp>
#include <berth/models/detail/model_ends.hpp>
#include <berth/parallel/plan.hpp>

namespace berth::detail {

class part_sizes {
 protected:
  /// `options` are resolved.
  part_sizes(const model_weights& weights, decoder_options options, dtype type,
             int optimizer_shards = 1)
      : weights_(weights),
        options_(std::move(options)),
        config_(weights.config()),
        ends_(weights, options_),
        type_(type),
        shards_(optimizer_shards) {
    options_.adapter = nullptr;  // new adapters have the same sizes
  }

  static std::size_t size(i64 bytes) { return static_cast<std::size_t>(bytes); }
  std::size_t elements(i64 count) const { return size(count * size_of(type_)); }

  /// The floats that the rotary tables have for a token.
  i64 rotary_width() const { return (config_.window_rope ? 2 : 1) * config_.head_size; }

  /// The rotary frequencies, and the scalars of the optimizer and the loss scale.
  std::size_t small_tensors() const { return size(2 * rotary_width() + 256); }

  /// AdamW's two moments, its master copy, and the tensor's share of the kernels' tables.
  part_cost trained(i64 count, dtype type) const {
    const i64 own = smaller(count, elements_per_rank(count, shards_));
    return {.gradients = size(4 * count),
            .optimizer = size((type == dtype::f32 ? 8 : 12) * own +
                              8 * divide_up(count, parameter_pieces::piece)) +
                         sizeof(parameter_entry)};
  }

  /// Quantizing while loading holds some rows as the file has them, and a random matrix whole.
  std::size_t loading_scratch(const shape& extents) const {
    return std::max(size(4 * smaller(extents.elements(), quantized_piece + 65 * extents[1])),
                    elements(extents.elements()));
  }

  /// A tensor of the right size on `place`.
  weight_data stand_in_for(device& place, const std::string& name, const shape& extents) const {
    if (!weights_.is_quantized(name)) return {allocate(place, type_, extents), nullptr};
    auto packed = std::make_shared<quantized_data>(fresh_layout(quant_format::int8, extents));
    packed->codes =
        allocate(place, dtype::u8, {static_cast<i64>(weights_.bytes_on_device(name, type_))});
    return {{}, packed};
  }

  /// Makes a block or the tower on an empty dry device. `cost` gets its weights, and the scratch of
  /// loading them.
  template <class Part, class... Which>
  std::shared_ptr<Part> load(device& place, part_cost& cost, Which... which) const {
    std::size_t loading = 0;
    const auto read = [&](const std::string& name, const tensor_spec& spec) {
      if (weights_.is_quantized(name)) loading = std::max(loading, loading_scratch(spec.extents));
      return stand_in_for(place, name, spec.extents);
    };
    auto run = std::make_shared<Part>(layer_source(place, type_, config_, options_, read),
                                      *access::of(weights_), which..., options_.recompute);
    cost.weights = place.memory().in_use;
    cost.scratch = place.memory().peak - cost.weights + loading;
    return run;
  }

  /// A batch of images with so many tokens in all, each as square as its tokens allow. They have no
  /// bytes, which a dry device does not read.
  any_tokens images_on(device& place, i64 tokens, i64 largest) const {
    any_tokens batch{};
    access::raw(batch.dropout_keys) = allocate(place, dtype::i64, {tokens});
    const i64 side = config_.images.value().side;
    for (i64 first = 0; first < tokens; first += largest) {
      const i64 count = smaller(largest, tokens - first);
      auto rows = static_cast<i64>(std::sqrt(count));
      while (count % rows != 0) --rows;
      batch.images.push_back(
          {{first, rows, count / rows},
           std::make_shared<image>(image{{rows * side, count / rows * side}, {}})});
    }
    return batch;
  }

  part_cost plain(i64 count, bool learns) const {
    part_cost out = learns ? trained(count, type_) : part_cost{};
    out.weights = elements(count);
    return out;
  }

  /// One that is stored quantized is expanded either once, while loading, or for each use.
  part_cost end_matrix(const char* end, bool learns) const {
    part_cost out = plain(ends_.extents.elements(), learns);
    const char* stored = ends_.in_model(end);
    if (ends_.in_adapter(end) != nullptr || !weights_.is_quantized(stored)) return out;
    out.scratch = weights_.bytes_on_device(stored, type_);
    if (ends_.is_quantized(end)) std::swap(out.weights, out.scratch);
    return out;
  }

  const model_weights& weights_;
  decoder_options options_;
  const decoder_config& config_;
  model_ends ends_;
  dtype type_;
  int shards_;
};

}  // namespace berth::detail
