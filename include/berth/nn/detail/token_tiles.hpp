// A sublayer that treats each token alone, run over a long sequence in tiles. It keeps only its
// input, and backward runs each tile again. Within activation checkpointing that costs no more,
// since it takes the place of the second run.
#pragma once

#include <berth/nn/detail/final_gemm.hpp>
#include <berth/nn/detail/layer_data.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

class token_tiles {
 public:
  /// With `only_graph`, nothing reads the result's values.
  using sublayer =
      std::function<variable(const variable& x, const sublayer_data&, bool only_graph)>;

  /// Each tile adds to the parameters' gradients by itself, so those must be leaves.
  BERTH_LAZY static bool serve(const variable& x, const sublayer_data& layers) {
    const i64 tile = layers.pass.context.tile_tokens, tokens = x.value.extents[0];
    const array& keys = layers.pass.dropout_keys;
    return tile > 0 && tokens > tile && (!keys || keys.extents == shape{tokens}) &&
           std::ranges::all_of(parameters_of(layers),
                               [](const auto& origin) { return !origin || origin->leaf; });
  }

  BERTH_LAZY static variable run(const char* name, const variable& x, const sublayer_data& layers,
                                 const sublayer& part) {
    return final_gemm::offer([&](bool only_graph) {
      token_tiles node(x.value, layers, part);
      node_inputs origins = parameters_of(layers);
      origins.insert(origins.begin(), x.origin);
      array y = only_graph ? x.value : node.forward();
      return record(name, std::move(y), std::move(origins), std::move(node));
    });
  }

  BERTH_LAZY void operator()(const array& dy, gradient_sink& inputs) const {
    const array dx = inputs.wants(0) ? allocate_like(*x_) : array{};
    each_tile([&](const auto& rows_of, const sublayer_data& layers) {
      const variable start = dx ? make_leaf(rows_of(*x_)) : variable(rows_of(*x_));
      const auto end = [&] {
        const recording_scope on(true);
        return part_(start, layers, true).origin;
      }();
      const array arrived = propagate(end, rows_of(dy), start.origin.get());
      if (dx) assign(rows_of(dx), arrived);
    });
    inputs.add(0, dx);
  }

 private:
  token_tiles(const array& x, sublayer_data layers, sublayer part)
      : x_(x), layers_(std::move(layers)), part_(std::move(part)) {}

  BERTH_LAZY static node_inputs parameters_of(const sublayer_data& layers) {
    node_inputs all{layers.norm.weight.origin, layers.output_norm.weight.origin};
    layer_group linears = layers.inner;
    if (layers.outer) linears.push_back(*layers.outer);
    for (const auto& [weight, bias, adapter] : linears)
      all.insert(all.end(), {weight.plain.origin, bias.origin, adapter.a.origin, adapter.b.origin});
    return all;
  }

  BERTH_LAZY array forward() const {
    const recording_scope off(false);
    array y = allocate_like(*x_);
    each_tile([&](const auto& rows_of, const sublayer_data& layers) {
      assign(rows_of(y), part_(rows_of(*x_), layers, false).value);
    });
    return y;
  }

  template <class Run>
  void each_tile(const Run& run) const {
    const i64 tokens = (*x_).extents[0], tile = layers_.pass.context.tile_tokens;
    sublayer_data layers = layers_;
    for (i64 first = 0; first < tokens; first += tile) {
      const auto rows_of = [&](const array& all) {
        return all ? sliced(all, 0, first, smaller(tile, tokens - first)) : all;
      };
      layers.pass.dropout_keys = rows_of(layers_.pass.dropout_keys);
      run(rows_of, layers);
    }
  }

  saved x_;
  sublayer_data layers_;
  sublayer part_;
};

}  // namespace berth::detail
