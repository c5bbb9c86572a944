// The estimate of a decoder's memory and time. Blocks are measured, and the two ends, which all
// families share, are calculated. Tests hold the sum against real peaks.
#pragma once

#include <berth/loss/detail/workspace.hpp>
#include <berth/models/costs.hpp>
#include <berth/models/detail/part_sizes.hpp>
#include <berth/models/detail/planning_device.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth {
namespace detail {

class decoder_estimate : part_sizes {
 public:
  /// `options` are resolved.
  decoder_estimate(const model_weights& weights, decoder_options options,
                   const decoder_workload& work)
      : part_sizes(weights, std::move(options), work.type, work.optimizer_shards), work_(work) {}

  model_cost model() const {
    model_cost out{.embedding = embedding(),
                   .head = head(),
                   .tied = ends_.tied,
                   .boundary = states(config_.hidden),
                   .side_bytes = 2 * (floats(5) + 16),  // the blocks and the head get a copy each
                   .micro_batches = work_.micro_batches};
    out.each_device = {.weights = small_tensors(),
                       .activations = floats(rotary_width()),
                       .scratch = 2 * out.boundary};
    for (i64 index = 0; index < config_.blocks; ++index) out.blocks.push_back(block(index));
    return out;
  }

 private:
  /// So many values for each token of a micro-batch.
  std::size_t states(i64 width) const { return elements(work_.tokens * width); }
  std::size_t floats(i64 width) const { return size(4 * work_.tokens * width); }

  part_cost block(i64 index) const {
    planning_device place(work_.kind, work_.longest);
    const auto in_use = [&] { return place.memory().in_use; };
    part_cost out;
    const auto run = load_block(place, index, out);
    for (const parameter& each : run->parameters)
      out += trained(each.shape().elements(), access::of(each).value.type);

    const sequence_context<stand_in> context = run->context_for(tokens_on(place));
    const router_watch routers(1);
    const std::size_t without_gradients = in_use();
    pass(*run, context, place);  // the gradients stay for the rest of the step
    const std::size_t idle = in_use();
    out.gradients = std::max(out.gradients, idle - without_gradients);
    place.reset_peak();
    place.multiply_adds = 0;
    out.activations = pass(*run, context, place) - idle;
    out.scratch = std::max(out.scratch, place.memory().peak - idle - out.activations);
    out.time = place.multiply_adds;
    return out;
  }

  any_tokens tokens_on(device& place) const {
    any_tokens batch{};
    access::raw(batch.positions) = allocate(place, dtype::i32, {work_.tokens});
    access::raw(batch.dropout_keys) = allocate(place, dtype::i64, {work_.tokens});
    batch.lengths = {work_.tokens};
    return batch;
  }

  /// Runs forward and backward, and returns the bytes that are in use in between, without the
  /// result.
  std::size_t pass(const block_run& run, const sequence_context<stand_in>& context,
                   device& place) const {
    const recording_scope on(true);
    const scoped_value adapted(adapters_on(), true);
    const auto states = [&] { return allocate(place, work_.type, {work_.tokens, config_.hidden}); };
    variable x = make_leaf(states());
    const std::shared_ptr<node> input = x.origin;
    const std::shared_ptr<node> result = run(std::move(x), context).origin;
    const std::size_t kept = place.memory().in_use;
    const array gradient = states();  // held here, since a block cannot count on reusing it
    propagate(result, gradient, input.get());
    return kept;
  }

  part_cost embedding() const {
    part_cost out = end_matrix(embedding_name, ends_.trains_embedding);
    out.scratch += states(config_.hidden) * (config_.embedding_scale == 1 ? 1 : 2) + floats(3);
    return out;
  }

  part_cost head() const {
    part_cost out = plain(config_.hidden, options_.full);
    if (!ends_.tied) out += end_matrix(head_name, ends_.trains_head);
    const i64 vocabulary = ends_.extents[0];
    out.activations = states(2 * config_.hidden) + floats(1);
    const backend_tuning& tuning = backend_of(work_.kind).tuning;
    std::size_t workspace = 0;
    for (const bool epilogue : {false, tuning.loss.has_epilogue && work_.type != dtype::f16}) {
      // Many rows give the largest chunk, which is what fewer rows can reach too.
      const fused_problem many{.rows = 1 << 30,
                               .depth = config_.hidden,
                               .vocabulary = vocabulary,
                               .type = work_.type,
                               .epilogue = epilogue,
                               .compacted = true,
                               .d_hidden = true,
                               .d_weight = ends_.trains_head};
      const i64 rows =
          smaller(larger<i64>(work_.counted, 1), plan_chunks("plan", many, tuning, 0).rows);
      workspace = std::max(workspace, size(rows * row_bytes(many, vocabulary)));
    }
    // The terms of a trained norm's gradient, and their partial sums.
    const std::size_t norm_terms = options_.full ? floats(config_.hidden * 33 / 32 + 1) : 0;
    out.scratch += states(config_.hidden) + floats(4) + std::max(workspace, norm_terms);
    // The logits, the gradient of the hidden states, and perhaps the head's own.
    out.time = (ends_.trains_head ? 3 : 2) * static_cast<double>(work_.counted) *
               static_cast<double>(ends_.extents.elements());
    return out;
  }

  decoder_workload work_;
};

}  // namespace detail

BERTH_OUT_OF_LINE model_cost decoder_costs(const model_weights& weights,
                                           const decoder_options& options,
                                           const decoder_workload& work) {
  detail::require(work.counted >= 0 && work.counted <= work.tokens && work.longest >= 0 &&
                      work.longest <= work.tokens,
                  "decoder_costs: a micro-batch of ", work.tokens, " tokens cannot have ",
                  work.counted, " that count and a row of ", work.longest);
  detail::require(work.optimizer_shards >= 1, "decoder_costs: optimizer_shards must be at least 1");
  return detail::decoder_estimate(weights, weights.resolve(options), work).model();
}

}  // namespace berth
