// The estimate of a Llama's memory and time.
#pragma once

#include <berth/backend/kernels/optimizer.hpp>
#include <berth/loss/workspace.hpp>
#include <berth/models/llama_plan.hpp>
#include <berth/nn/blocked_attention.hpp>

namespace berth {
namespace detail {

/// Follows what llama_block.hpp and the layers in nn/ allocate. Tests hold it against real peaks.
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

  part_cost block(i64 index) const {
    const std::string prefix = llama_config::block_name(index) + ".";
    part_cost out;
    for (const char* norm :
         {"input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"})
      out += stored(prefix + norm + ".weight");
    std::size_t adapters_keep = 0;
    std::map<std::string, bool> learns;
    for (const auto& [name, extents] : config_.linear_shapes()) {
      out += stored(prefix + name + ".weight");
      out += stored(prefix + name + ".bias");
      const bool adapted = options_.lora && options_.lora->covers(prefix + name);
      learns[name.substr(name.find('.') + 1)] = adapted || options_.full;
      if (!adapted) continue;
      const i64 rank = options_.lora->rank;
      for (const i64 side : extents) {
        out += trained(rank * side, dtype::f32);
        out.weights += size(4 * rank * side);
        if (work_.type != dtype::f32) adapters_keep += elements(rank * side);
      }
      adapters_keep += states(rank);
    }

    const i64 hidden = config_.hidden;
    const i64 inner = config_.intermediate;
    const i64 queries = config_.heads * config_.head_size;
    const i64 keys = config_.key_value_heads * config_.head_size;
    const std::size_t all = adapters_keep + floats(config_.heads) +
                            states(4 * hidden + 2 * inner + 2 * queries + 2 * keys +
                                   (config_.head_norms ? queries + keys : 0));
    // A frozen layer does not keep its input.
    const std::size_t dropped =
        states((learns["q_proj"] || learns["k_proj"] || learns["v_proj"] ? 0 : hidden) +
               (learns["gate_proj"] || learns["up_proj"] ? 0 : hidden));
    out.activations = options_.recompute ? states(hidden) : all - dropped;

    // The backward pass needs the most, in the feed-forward part or after that is freed.
    const bool drops_out = options_.lora && options_.lora->dropout > 0;
    const std::size_t feed_forward = states((drops_out ? 3 : 1) * larger(inner, hidden));
    const i64 scores =
        config_.heads * round_up(work_.longest, 8) *
        smaller(blocked_attention::block_size(work_.kind == device_kind::cpu), work_.longest);
    const std::size_t attention = states(5 * queries + 2 * keys) +
                                  floats(2 * keys + larger(hidden, queries)) + size(8 * scores) +
                                  (work_.type == dtype::f32 ? 0 : elements(2 * scores));
    const std::size_t freed = states(2 * inner + 2 * hidden);
    out.scratch += all - out.activations + states(2 * hidden) +
                   (options_.lora ? states(options_.lora->rank) : 0) +
                   std::max(feed_forward + freed, attention) - freed;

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
    const bool on_cpu = work_.kind == device_kind::cpu;
    std::size_t workspace = 0;
    for (const bool epilogue : {false, !on_cpu && work_.type != dtype::f16}) {
      // Many rows give the largest chunk, which is what fewer rows can reach too.
      const fused_problem many{1 << 30,    config_.hidden, config_.vocabulary,
                               work_.type, on_cpu,         epilogue,
                               true,       true,           options_.full};
      const i64 rows = smaller(larger<i64>(work_.counted, 1), plan_chunks("plan", many, 0).rows);
      workspace = std::max(workspace, size(rows * row_bytes(many, config_.vocabulary)));
    }
    const std::size_t norm_terms = options_.full ? floats(config_.hidden * 33 / 32 + 1) : 0;
    out.scratch += states(config_.hidden) + floats(4) + std::max(workspace, norm_terms);
    out.time = products() * static_cast<double>(work_.counted) * config_.head_cost();
    return out;
  }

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
