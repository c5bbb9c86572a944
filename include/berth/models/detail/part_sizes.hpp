// What the estimates of training and of generation share: dry runs, and the sizes of the weights.
#pragma once

#include <berth/detail/backend/kernels/adamw_8bit.hpp>
#include <berth/models/detail/counting_device.hpp>
#include <berth/models/detail/decoder_core.hpp>
#include <berth/models/detail/model_ends.hpp>
#include <berth/models/detail/offload.hpp>
#include <berth/models/detail/sharded_weights.hpp>
#include <berth/nn/detail/blocked_attention.hpp>
#include <berth/nn/detail/flash_attention.hpp>
#include <berth/nn/detail/fused_attention.hpp>
#include <berth/parallel/plan.hpp>

#include <numeric>

namespace berth::detail {

/// Attention in a dry run. Its memory depends on how the tokens are cut into sequences, and no one
/// cut is the worst, so this allocates the most that any could need.
class worst_attention final : public attention_kernel {
 public:
  /// The time is that of sequences of `length`, and the memory that of any up to `*longest`.
  worst_attention(counting_device& place, const attention_rule& rule, i64 length,
                  std::shared_ptr<const i64> longest)
      : place_(&place), rule_(rule), length_(length), longest_(std::move(longest)) {}

  void forward(const attention_arrays& data) override {
    kept_ = take(flash() ? flash_attention<>::most_kept(data)
                         : data.q.extents[0] * i64{sizeof(sequence_span)} +
                               (fused(data) ? fused_attention<>::most_kept(data) : 0));
    count(data, 2);
  }

  void backward(const attention_arrays& data) override { count(data, 5); }

 private:
  bool flash() const { return place_->tuning().attention.flash; }

  /// cuDNN may decline at any time, and fall back to blocked attention.
  bool fused(const attention_arrays& data) const {
    return backend_of(place_->id().kind).open_attention != nullptr && data.q.type != dtype::f32;
  }

  array take(i64 bytes) const { return detail::allocate(*place_, dtype::u8, {bytes}); }

  void count(const attention_arrays& data, int gemms) const {
    take(larger((flash() ? flash_attention<>::most_scratch : blocked_attention<>::most_scratch)(
                    data, *longest_),
                fused(data) ? fused_attention<>::most_scratch(data) : 0));
    const auto length = static_cast<double>(length_);
    const double window =
        rule_.window > 0 ? std::min(static_cast<double>(rule_.window), length) : length;
    const double seen = (rule_.causal ? 1 : 2) * window * (1 - window / length / 2);
    place_->multiply_adds += gemms * seen * static_cast<double>(data.q.elements());
  }

  counting_device* place_;
  attention_rule rule_;
  i64 length_;
  std::shared_ptr<const i64> longest_;
  array kept_;
};

/// A device for a dry run. Without `longest_sequence`, attention takes the sequences as they come,
/// and the longest so far counts for its memory.
BERTH_LAZY inline std::shared_ptr<counting_device> dry_run_on(device_kind kind,
                                                              std::optional<i64> longest_sequence) {
  auto dry = std::make_shared<counting_device>(kind);
  dry->replace_attention(
      [place = dry.get(), fixed = longest_sequence.has_value(),
       longest = std::make_shared<i64>(larger<i64>(longest_sequence.value_or(1), 1))](
          const attention_arrays&, const attention_rule& rule, i64 length) {
        if (!fixed) *longest = larger(*longest, length);
        return std::make_shared<worst_attention>(*place, rule, fixed ? *longest : length, longest);
      });
  return dry;
}

/// For the planner's times: a link of 25 GB/s beside GEMMs at 100 TFLOP/s.
inline constexpr double multiply_adds_per_copied_byte = 2000;

class part_sizes {
 protected:
  /// `options` are resolved.
  BERTH_LAZY part_sizes(const model_weights& weights, decoder_options options, dtype type,
                        int optimizer_shards = 1, bool eight_bit_moments = false)
      : weights_(weights),
        options_(std::move(options)),
        family_(access::of(weights)),
        config_(weights.config()),
        ends_(weights, options_),
        type_(type),
        shards_(optimizer_shards),
        eight_bit_moments_(eight_bit_moments) {
    options_.adapter = nullptr;  // new adapters have the same sizes
  }

  static std::size_t size(i64 bytes) { return static_cast<std::size_t>(bytes); }
  std::size_t elements(i64 count) const { return size(count * size_of(type_)); }

  /// The floats per token in the rotary tables.
  i64 rotary_width() const {
    const auto& window = config_.window_rope;
    return 2 *
           (std::ssize(config_.rope.frequencies) + (window ? std::ssize(window->frequencies) : 0));
  }

  /// The same in the temporary table of LongRoPE's long sequences.
  i64 long_rotary_width() const { return 2 * std::ssize(config_.rope.long_frequencies); }

  /// The rotary frequencies, and the scalars of the optimizer and the loss scale.
  std::size_t small_tensors() const {
    return size(2 * (rotary_width() + long_rotary_width()) + 256 + (eight_bit_moments_ ? 2048 : 0));
  }

  /// AdamW's two moments, its master copy, and the tensor's share of the kernels' tables.
  part_cost trained(i64 count, dtype type) const { return trained(count, type, shards_); }

  part_cost trained(i64 count, dtype type, int ranks) const {
    const i64 own = smaller(count, elements_per_rank(count, ranks));
    const i64 moments = eight_bit_moments_ && count >= moment_block::least_parameter
                            ? 2 * own + 8 * divide_up(own, moment_block::size)
                            : 8 * own;
    return {.gradients = size(4 * count),
            .optimizer = size(moments + (type == dtype::f32 ? 0 : 4 * own) +
                              8 * divide_up(count, parameter_pieces::piece)) +
                         sizeof(parameter_entry)};
  }

  /// Quantizing while loading holds some rows as the file has them, and a random matrix whole.
  std::size_t loading_scratch(const shape& extents) const {
    return std::max(size(4 * smaller(extents.elements(), quantized_piece + 65 * extents[1])),
                    elements(extents.elements()));
  }

  /// A tensor of the right size on `place`.
  BERTH_LAZY weight_data placeholder_for(device& place, const std::string& name,
                                         const shape& extents) const {
    if (!weights_.is_quantized(name)) return {allocate(place, type_, extents), nullptr};
    // Experts that cannot be stacked are already refused in a dry run, with their bits.
    const int bits =
        weights_.source() ? bits_in(*weights_.source(), weights_.stored_name(name)) : 8;
    return {{}, quantized_placeholder(place, extents, weights_.bytes_on_device(name, type_), bits)};
  }

  /// Returns `make(source)`, which loads a part onto an empty dry device, and the parameters that
  /// it leaves in `source`. `cost` gets its weights, and the scratch memory of loading them.
  template <class Make>
  auto load(device& place, part_cost& cost, const Make& make) const {
    std::size_t loading = 0;
    const auto read = [&](const std::string& name, const tensor_spec& spec) {
      const bool packed = weights_.is_quantized(name), stack = spec.role == tensor_role::stack;
      const shape extents = packed ? spec.packed_extents() : spec.extents;
      const shape matrix = stack ? axes(extents, 1, 3) : extents;
      // A stack is made one matrix at a time, which may have to be transposed as floats.
      const std::size_t one = stack ? size(4 * matrix.elements()) : 0;
      loading = std::max(loading, one + (packed ? loading_scratch(matrix) : 0));
      return placeholder_for(place, name, extents);
    };
    layer_source source(place, type_, config_, options_, read,
                        [&](const std::string& name) { return weights_.contains(name); });
    auto part = make(source);
    cost.weights = place.memory().in_use;
    cost.scratch = place.memory().peak - cost.weights + loading;
    return std::pair(std::move(part), source.parameters);
  }

  /// The block stays resident in the dry run. If the options stream it, `cost` says so.
  BERTH_LAZY std::shared_ptr<block_run> load_block(device& place, part_cost& cost,
                                                   i64 index) const {
    std::optional<block_weights> own;
    const auto note = [&](block_weights weights) {
      own = std::move(weights);
      return nullptr;
    };
    const auto make = [&](const layer_source& source) {
      return std::make_shared<block_run>(source, family_, index, index + 1, options_.recompute,
                                         note);
    };
    auto run = load(place, cost, make).first;
    if (own) count_streaming(cost, *own);
    return run;
  }

  /// Moves a block's `weights` from its resident bytes to where the options keep them.
  void count_streaming(part_cost& cost, const block_weights& weights) const {
    if (shards_weights()) {
      count_shards(cost, weights);
      cost.slots *= streamed_weights::slots;
      return;
    }
    if (!options_.offload.weights || weights.empty()) return;
    for (const auto& each : weights.parts()) cost.weights -= each.memory->bytes();
    cost.host_weights = weights.most_bytes();
    cost.slots = streamed_weights::slots * weights.most_bytes();
  }

  bool shards_weights() const { return options_.shard_weights && shards_ > 1; }

  /// Leaves a rank's share of `weights` in `cost`, with one slot for them all and their gradients.
  BERTH_LAZY void count_shards(part_cost& cost, const block_weights& weights) const {
    if (!shards_weights() || weights.empty()) return;
    const std::size_t share = bytes_per_rank(weights.most_bytes(), shards_);
    cost.slots = cost.gathered = share * size(shards_);
    for (const auto& each : weights.parts()) {
      cost.weights -= each.memory->bytes();
      if (!each.trained) continue;
      const i64 count = static_cast<i64>(each.memory->bytes()) / size_of(type_);
      cost.weights += elements(share_of(count));
      cost.slots += size(4 * (count + share_of(count)));
    }
    if (weights.parts().front().trained) return;
    (options_.offload.weights ? cost.host_weights : cost.weights) += share;
  }

  i64 share_of(i64 count) const { return smaller(count, elements_per_rank(count, shards_)); }

  tower_run load_tower(device& place, part_cost& cost) const {
    const auto make = [&](auto& source) { return tower_run(source, *family_, options_.recompute); };
    return load(place, cost, make).first;
  }

  /// The type and shape of a tensor that passes between blocks besides the hidden states.
  struct passed_tensor {
    std::size_t index;  ///< in the `activations`
    dtype type;
    shape extents;  ///< the first is the tokens'
  };
  using passed_tensors = std::vector<passed_tensor>;

  BERTH_LAZY static passed_tensors passed_in(const activations& x) {
    passed_tensors all;
    for (std::size_t i = 1; i < x.size(); ++i) {
      if (x[i].value) all.push_back({i, x[i].value.type, x[i].value.extents});
    }
    return all;
  }

  static std::size_t bytes_per_token(const passed_tensors& passed) {
    i64 bytes = 0;
    for (const auto& [index, type, extents] : passed)
      bytes += axes(extents, 1, extents.rank()).elements() * size_of(type);
    return size(bytes);
  }

  /// A block's input of so many tokens, without the hidden states.
  activations inputs_on(device& place, const passed_tensors& passed, i64 tokens) const {
    activations x(family_->hooks().tensors);
    for (passed_tensor each : passed) {
      require(each.extents.rank() > 0,
              "decoder: a family's activations must have the tokens as their first axis");
      each.extents[0] = tokens;
      x[each.index] = allocate(place, each.type, each.extents);
    }
    return x;
  }

  BERTH_LAZY static any_tokens batch_on(device& place, std::vector<i64> lengths) {
    any_tokens batch{};
    const i64 tokens = std::accumulate(lengths.begin(), lengths.end(), i64{0});
    access::raw(batch.ids) = access::raw(batch.targets) = access::raw(batch.positions) =
        allocate(place, dtype::i32, {tokens});
    batch.lengths = std::move(lengths);
    return batch;
  }

  /// A batch of images with so many tokens in all, each as square as its tokens allow. They have no
  /// bytes, which a dry device does not read.
  BERTH_LAZY any_tokens images_on(device& place, i64 tokens, i64 largest) const {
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

  /// The embedding or the head. If it is stored quantized, it is dequantized either once, while
  /// loading, or for each use.
  BERTH_LAZY part_cost end_matrix(const std::string& end, bool learns) const {
    part_cost out = plain(ends_.extents.elements(), learns);
    const std::string& stored = ends_.in_model(end);
    if (stored_quantized(end)) out.scratch = weights_.bytes_on_device(stored, type_);
    if (ends_.is_quantized(end)) std::swap(out.weights, out.scratch);
    if (!shards_weights()) return out;
    const auto dry = dry_run_on(device_kind::cpu, 1);
    const weight_data own = ends_.is_quantized(end)
                                ? placeholder_for(*dry, stored, ends_.extents)
                                : weight_data{allocate(*dry, type_, ends_.extents), nullptr};
    count_shards(out, block_weights({{end, own.plain.value.memory, own.packed, learns}}));
    if (learns) out.gradients = size(4 * share_of(ends_.extents.elements()));
    return out;
  }

  bool stored_quantized(const std::string& end) const {
    return ends_.in_adapter(end) == nullptr && weights_.is_quantized(ends_.in_model(end));
  }

  /// The most rows in a shard of the embedding or the head. A quantized one is cut between tiles.
  i64 shard_rows_of(const std::string& end, std::size_t devices) const {
    return smaller(ends_.extents[0],
                   ends_.shards_on(devices)[0].count + (stored_quantized(end) ? 128 : 0));
  }

  /// `end_matrix` for the largest of so many shards. Ranks do not shard its optimizer state again.
  BERTH_LAZY part_cost end_shard(const std::string& end, bool learns, std::size_t devices) const {
    const i64 rows = shard_rows_of(end, devices), count = rows * config_.hidden;
    part_cost out = learns ? trained(count, type_, 1) : part_cost{};
    out.weights = elements(count);
    if (!stored_quantized(end)) return out;
    // A shard undoes double quantization, and has its own tables.
    const std::size_t whole = weights_.bytes_on_device(ends_.in_model(end), type_);
    out.scratch =
        whole * size(rows) / size(ends_.extents[0]) * 9 / 8 + size(2 * config_.hidden + 256);
    if (ends_.is_quantized(end)) std::swap(out.weights, out.scratch);
    return out;
  }

  const model_weights& weights_;
  decoder_options options_;
  std::shared_ptr<const configured_family> family_;
  const decoder_config& config_;
  model_ends ends_;
  dtype type_;
  int shards_;
  bool eight_bit_moments_;
};

}  // namespace berth::detail
