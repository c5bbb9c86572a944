// The floor of a LoRA step: its GEMMs alone, each taken once and as a whole.
#pragma once

#include <berth/detail/backend/multiply.hpp>
#include <berth/models/config.hpp>
#include <berth/tensor/create.hpp>

namespace benchmark {

/// All blocks use the same arrays, which are therefore more often in a cache than a step's.
class step_floor {
  using array = berth::detail::array;
  using i64 = std::int64_t;

 public:
  /// The sequences have one length.
  step_floor(berth::detail::device& place, berth::dtype type, const berth::decoder_config& config,
             const std::vector<i64>& lengths)
      : place_(&place), type_(type), blocks_(config.blocks) {
    const i64 length = lengths[0];
    const i64 tokens = std::ssize(lengths) * length;
    const i64 hidden = config.hidden, width = config.intermediate;
    const i64 queries = config.heads * config.head_size;
    const i64 keys = config.key_value_heads * config.head_size;
    // q, k and v, then o, gate, up and down.
    for (const auto& [in, out] : {std::pair{hidden, queries},
                                  {hidden, keys},
                                  {hidden, keys},
                                  {queries, hidden},
                                  {hidden, width},
                                  {hidden, width},
                                  {width, hidden}}) {
      const bool reads_block_input = layers_.size() < 3;
      layer& made = layers_.emplace_back(gemm(1, tokens, in, out), reads_block_input);
      if (place.id().kind != berth::device_kind::cpu) continue;
      made.a = gemm(1, tokens, in, rank);
      made.b = gemm(1, tokens, rank, out);
      made.deeper_input = gemm(1, tokens, in + rank, out);
      made.deeper_output = gemm(1, tokens, in, out + rank);
    }
    head_ = gemm(1, tokens, config.hidden, config.vocabulary);
    if (place.id().kind != berth::device_kind::cpu) return;
    // A query sees half of the keys on average.
    scores_ = gemm(std::ssize(lengths) * config.key_value_heads,
                   length * config.heads / config.key_value_heads, config.head_size, length / 2);
  }

  /// Each matrix times its input and its output's gradient, and if `trained` those two together.
  void weights(bool trained) const {
    for (i64 block = 0; block < blocks_; ++block) {
      for (const layer& each : layers_) {
        each.base.forward();
        if (block > 0 || !each.reads_block_input) each.base.input_gradient();
        if (trained) each.base.weight_gradient();
      }
    }
    head_.forward();
    head_.input_gradient();
    if (trained) head_.weight_gradient();
  }

  /// Also the six GEMMs of each adapter, two of them as extra depth in the frozen matrix's, and
  /// the six of each block's attention. It is for CPUs: on a GPU, fused attention beats its GEMMs.
  void all() const {
    for (i64 block = 0; block < blocks_; ++block) {
      for (const layer& each : layers_) {
        each.a.forward();
        each.deeper_input.forward();
        each.b.input_gradient();
        if (block > 0 || !each.reads_block_input) each.deeper_output.input_gradient();
        each.a.weight_gradient();
        each.b.weight_gradient();
      }
      // The GEMMs with the values have the shapes of those with the keys.
      for (int twice = 0; twice < 2; ++twice) {
        scores_.forward();
        scores_.input_gradient();
        scores_.weight_gradient();
      }
    }
    head_.forward();
    head_.input_gradient();
  }

 private:
  static constexpr i64 rank = 16;

  /// y = x w'. Gradients go to arrays of their own, so that the values stay ordinary.
  struct operands {
    array x, w, dy, y, dx, dw;

    void forward() const { multiply_into(y, x, transposed(w)); }
    void input_gradient() const { multiply_into(dx, dy, w); }
    void weight_gradient() const { multiply_into(dw, transposed(dy), x); }
  };

  struct layer {
    layer(operands frozen, bool first) : base(std::move(frozen)), reads_block_input(first) {}

    operands base, a, b, deeper_input, deeper_output;
    bool reads_block_input;  ///< the first block's needs no gradient
  };

  operands gemm(i64 batch, i64 rows, i64 in, i64 out) const {
    const auto random = [&](i64 height, i64 width) {
      return random_array(*place_, type_, {batch, height, width}, 1, true, 0, 1);
    };
    const array x = random(rows, in), w = random(out, in), dy = random(rows, out);
    return {x, w, dy, allocate_like(dy), allocate_like(x), allocate_like(w)};
  }

  berth::detail::device* place_;
  berth::dtype type_;
  i64 blocks_;
  std::vector<layer> layers_;
  operands head_, scores_;
};

}  // namespace benchmark
