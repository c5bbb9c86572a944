// The estimate of a Llama's memory and time.
#pragma once

#include <berth/detail/backend/kernels/optimizer.hpp>
#include <berth/loss/detail/workspace.hpp>
#include <berth/models/llama_plan.hpp>
#include <berth/nn/detail/blocked_attention.hpp>
#include <berth/nn/detail/projection.hpp>

namespace berth {
namespace detail {

/// Follows what the layers in nn/ allocate. Tests hold it against real peaks.
class llama_estimate {
 public:
  llama_estimate(const llama_loader& loader, const llama_weights& weights,
                 const llama_workload& work)
      : weights_(weights), options_(loader.options()), config_(weights.config()), work_(work) {}

  model_cost model() const {
    model_cost out{.embedding = stored("model.embed_tokens.weight", false),
                   .head = head(),
                   .tied = config_.tied,
                   .boundary = states(config_.hidden),
                   .side_bytes = 2 * (floats(5) + 16),  // the blocks and the head get a copy each
                   .micro_batches = work_.micro_batches};
    out.embedding.scratch += states(config_.hidden) + floats(3);
    // The rotary table; its frequencies, and the scalars of the optimizer and the loss scale.
    out.each_device = {.weights = size(2 * config_.head_size + 256),
                       .activations = floats(config_.head_size),
                       .scratch = 2 * out.boundary};
    for (i64 index = 0; index < config_.blocks; ++index) out.blocks.push_back(block(index));
    return out;
  }

 private:
  static std::size_t size(i64 bytes) { return static_cast<std::size_t>(bytes); }
  std::size_t elements(i64 count) const { return size(count * size_of(work_.type)); }

  /// So many values for each token of a micro-batch.
  std::size_t states(i64 width) const { return elements(work_.tokens * width); }
  std::size_t floats(i64 width) const { return size(4 * work_.tokens * width); }

  /// AdamW's two moments, its master copy, and the tensor's share of the kernels' tables.
  static part_cost trained(i64 count, dtype type) {
    return {.gradients = size(4 * count),
            .optimizer = size((type == dtype::f32 ? 8 : 12) * count +
                              8 * divide_up(count, parameter_pieces::piece)) +
                         sizeof(parameter_entry)};
  }

  /// A tensor of the checkpoint, if it has it. A quantized one is expanded for each use.
  part_cost stored(const std::string& name, bool stays_quantized = true) const {
    if (!weights_.contains(name)) return {};
    const shape& extents = weights_.shape_of(name);
    part_cost out = options_.full ? trained(extents.elements(), work_.type) : part_cost{};
    out.weights = elements(extents.elements());
    if (!weights_.is_quantized(name)) return out;
    out.scratch = weights_.bytes_on_device(name, work_.type);
    if (!stays_quantized) return out;
    std::swap(out.weights, out.scratch);
    // Quantizing while loading holds some rows as the file has them.
    return out +=
           {.scratch = size(4 * smaller(extents.elements(), quantized_piece + 65 * extents[1]))};
  }

  /// Linear layers that read the same input.
  struct group {
    part_cost cost;  ///< its activations are what its adapters keep
    i64 inputs = 0, outputs = 0, adapters = 0, margin = 0;
    bool learns = false;      ///< so it keeps its input
    std::size_t joining = 0;  ///< while loading, the weights exist twice
  };

  const backend_tuning& tuning() const { return backend_of(work_.kind).tuning; }
  std::size_t states(i64 width, i64 margin) const {
    return states(stride_with_margin(width, margin, tuning()));
  }

  group layers(const std::string& prefix, const std::vector<std::string>& names) const {
    group out;
    std::size_t quantized = 0;
    for (const std::string& name : names) {
      const std::string module = prefix + name;
      const shape& extents = weights_.shape_of(module + ".weight");
      out.cost += stored(module + ".weight");
      out.cost += stored(module + ".bias");
      out.inputs = extents[1];
      out.outputs += extents[0];
      quantized += weights_.is_quantized(module + ".weight") ? 1U : 0U;
      if (!options_.lora || !options_.lora->covers(module)) continue;
      ++out.adapters;
      for (const i64 side : extents) {
        out.cost += trained(options_.lora->rank * side, dtype::f32);
        out.cost.weights += size(4 * options_.lora->rank * side);
      }
    }
    out.learns = options_.full || out.adapters > 0;
    const i64 ranks = options_.lora ? out.adapters * options_.lora->rank : 0;
    const bool one_matrix = !options_.full && (quantized == 0 || quantized == names.size());
    if (one_matrix) out.margin = margin_for(ranks);
    const std::size_t whole =
        elements((out.outputs + out.margin) * stride_with_margin(out.inputs, out.margin, tuning()));
    if (one_matrix && quantized > 0) {
      out.cost.scratch = std::max(out.cost.scratch, whole);
    } else if (one_matrix && (names.size() > 1 || out.margin > 0)) {
      out.cost.weights += whole - elements(out.outputs * out.inputs);
      out.joining = whole;
    }
    const i64 depth = stacked_depth(ranks);
    out.cost.activations =
        elements(depth * (out.inputs + out.outputs)) + (out.margin == 0 ? states(depth) : 0);
    out.cost.scratch += states(depth) + size(4 * depth * out.inputs);
    return out;
  }

  /// What the blocked path needs for one batch of rows in the backward pass.
  std::size_t attention_scratch(i64 queries, i64 keys) const {
    const auto limits = tuning().attention;
    const i64 longest = blocked_attention::padded_length(work_.longest);
    const i64 tokens = larger(longest, work_.tokens / 2);
    const i64 block = smaller(limits.block, longest);
    const i64 scores =
        config_.heads * smaller(tokens * block, larger(limits.scores, block * longest));
    return elements(tokens * (3 * queries + 2 * keys)) + size(4 * tokens * 2 * keys) +
           size(8 * scores) + (work_.type == dtype::f32 ? 0 : elements(2 * scores));
  }

  part_cost block(i64 index) const {
    const std::string prefix = llama_config::block_name(index) + ".";
    const group qkv = layers(prefix + "self_attn.", {"q_proj", "k_proj", "v_proj"});
    const group o = layers(prefix + "self_attn.", {"o_proj"});
    const group gate_up = layers(prefix + "mlp.", {"gate_proj", "up_proj"});
    const group down = layers(prefix + "mlp.", {"down_proj"});
    part_cost out;
    for (const char* norm :
         {"input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"})
      out += stored(prefix + norm + ".weight");
    for (const group* each : {&qkv, &o, &gate_up, &down}) out += each->cost;

    // What each half of the block keeps: its input, and its inner layers' input and output.
    const i64 hidden = config_.hidden;
    const i64 queries = o.inputs;
    const i64 keys = config_.key_value_heads * config_.head_size;
    const auto wide = [&](const group& inner, const group& outer) {
      return states(inner.outputs, larger(inner.margin, outer.margin));
    };
    const auto half = [&](const group& inner, const group& outer) {
      return states(hidden) + (inner.learns ? states(hidden, inner.margin) : 0) +
             wide(inner, outer);
    };
    const std::size_t second_half = half(gate_up, down) + states(down.margin);
    const std::size_t all = out.activations + half(qkv, o) + second_half +
                            states(queries, o.margin) + floats(config_.heads) +
                            size(work_.tokens * i64{sizeof(row_span)}) +
                            (config_.head_norms ? states(queries + keys) : 0);
    out.activations = options_.recompute ? states(hidden) : all;

    // Beside that, the most is needed in the feed-forward half, or in attention's backward pass
    // after the other half is freed.
    const bool drops_out = options_.lora && options_.lora->dropout > 0;
    const i64 copies =
        !drops_out ? 1 : (options_.lora->rank > dropped_product_kernel::most_rank ? 3 : 2);
    const std::size_t norm =
        (drops_out ? 3 : 1) * states(hidden) + (options_.full ? norm_terms() : 0);
    const std::size_t feed_forward =
        std::max(size(copies) * states(down.inputs, down.margin), norm + states(hidden));
    const std::size_t attention =
        wide(qkv, o) + std::max(states(queries, o.margin) + attention_scratch(queries, keys), norm);
    out.scratch += all - out.activations + states(hidden) +
                   states(hidden, larger(o.margin, down.margin)) +
                   std::max(feed_forward + second_half, attention) - second_half;
    out.scratch = std::max({out.scratch, qkv.joining, o.joining, gate_up.joining, down.joining});

    // Multiply-adds. Attention has two products forward and five backward, on half of the scores.
    const double again = options_.recompute ? 1 : 0;
    out.time = static_cast<double>(work_.tokens) *
               ((products() + again) * config_.block_cost() +
                (3.5 + again) * static_cast<double>(work_.longest * queries));
    return out;
  }

  part_cost head() const {
    part_cost out = stored("model.norm.weight");
    out += stored("lm_head.weight");
    out.activations = states(2 * config_.hidden) + floats(1);
    std::size_t workspace = 0;
    for (const bool epilogue : {false, tuning().loss.has_epilogue && work_.type != dtype::f16}) {
      // Many rows give the largest chunk, which is what fewer rows can reach too.
      const fused_problem many{.rows = 1 << 30,
                               .depth = config_.hidden,
                               .vocabulary = config_.vocabulary,
                               .type = work_.type,
                               .epilogue = epilogue,
                               .compacted = true,
                               .d_hidden = true,
                               .d_weight = options_.full};
      const i64 rows =
          smaller(larger<i64>(work_.counted, 1), plan_chunks("plan", many, tuning(), 0).rows);
      workspace = std::max(workspace, size(rows * row_bytes(many, config_.vocabulary)));
    }
    out.scratch +=
        states(config_.hidden) + floats(4) + std::max(workspace, options_.full ? norm_terms() : 0);
    out.time = products() * static_cast<double>(work_.counted) * config_.head_cost();
    return out;
  }

  /// The terms of a trained norm's gradient, and their partial sums.
  std::size_t norm_terms() const { return floats(config_.hidden * 33 / 32 + 1); }

  /// A layer's output, its input's gradient, and perhaps its own.
  double products() const { return options_.full ? 3 : 2; }

  const llama_weights& weights_;
  const llama_options& options_;
  const llama_config& config_;
  llama_workload work_;
};

}  // namespace detail

BERTH_OUT_OF_LINE model_cost llama_costs(const llama_weights& weights, llama_options options,
                                         const llama_workload& work) {
  detail::require(work.counted >= 0 && work.counted <= work.tokens && work.longest >= 0 &&
                      work.longest <= work.tokens,
                  "llama_costs: a micro-batch of ", work.tokens, " tokens cannot have ",
                  work.counted, " that count and a row of ", work.longest);
  options.blocks.clear();
  const detail::llama_loader loader(weights, std::move(options), 1);
  return detail::llama_estimate(loader, weights, work).model();
}

}  // namespace berth
