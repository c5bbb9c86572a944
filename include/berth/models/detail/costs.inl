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
    if (config_.images) out.tower = tower();
    // The three axes of the positions, and one axis's part of the table.
    if (work_.image_tokens > 0) out.each_device.scratch += floats(6 + config_.head_size);
    for (i64 index = 0; index < config_.blocks; ++index) out.blocks.push_back(block(index));
    return out;
  }

 private:
  /// So many values for each token of a micro-batch.
  std::size_t states(i64 width) const { return elements(work_.tokens * width); }
  std::size_t floats(i64 width) const { return size(4 * work_.tokens * width); }

  part_cost block(i64 index) const {
    const auto dry = std::make_shared<planning_device>(work_.kind, work_.longest);
    planning_device& place = *dry;
    part_cost out;
    const auto run = load<block_run>(place, out, index, index + 1);
    const sequence_context<erased_device> context = run->context_for(tokens_on(place));
    const router_watch routers(1);
    measure(out, place, run->parameters, work_.tokens, [&] {
      variable x = make_leaf(states_on(place, work_.tokens));
      const std::shared_ptr<node> input = x.origin;
      return ends{input, (*run)(std::move(x), context).origin};
    });
    return out;
  }

  part_cost tower() const {
    const auto dry = std::make_shared<planning_device>(work_.kind, std::nullopt);
    planning_device& place = *dry;
    part_cost out;
    const auto run = load<tower_run>(place, out);
    const any_tokens batch = images_on(place, work_.image_tokens, work_.largest_image);
    measure(out, place, run->parameters, work_.image_tokens,
            [&] { return ends{nullptr, batch.images.empty() ? nullptr : (*run)(batch).origin}; });
    if (batch.images.empty()) return out;
    // The features and the text, both together, and the result; or the gradient of both in float.
    out.activations += floats(1);
    out.scratch = std::max(out.scratch, states(4 * config_.hidden) + floats(2 * config_.hidden));
    return out;
  }

  /// Of a part's graph. A frozen tower has none.
  struct ends {
    std::shared_ptr<node> input, result;
  };

  /// `forward` runs a part whose result has so many rows.
  void measure(part_cost& out, planning_device& place, const parameter_list& parameters, i64 rows,
               const std::function<ends()>& forward) const {
    for (const parameter& each : parameters)
      out += trained(each.shape().elements(), access::of(each).value.type);
    const recording_scope on(true);
    const scoped_value adapted(pass_context::current().adapters, true);
    const auto in_use = [&] { return place.memory().in_use; };
    // Returns the bytes that are in use between forward and backward, without the result.
    const auto pass = [&] {
      const ends graph = forward();
      const std::size_t kept = in_use();
      const array gradient =
          states_on(place, rows);  // held, since a part cannot count on reusing it
      if (graph.result) propagate(graph.result, gradient, graph.input.get());
      return kept;
    };
    const std::size_t without_gradients = in_use();
    pass();  // the gradients stay for the rest of the step
    const std::size_t idle = in_use();
    out.gradients = std::max(out.gradients, idle - without_gradients);
    place.reset_peak();
    place.multiply_adds = 0;
    out.activations = pass() - idle;
    out.scratch = std::max(out.scratch, place.memory().peak - idle - out.activations);
    out.time = place.multiply_adds;
  }

  array states_on(device& place, i64 rows) const {
    return allocate(place, work_.type, {rows, config_.hidden});
  }

  any_tokens tokens_on(device& place) const {
    any_tokens batch{};
    access::raw(batch.positions) = allocate(place, dtype::i32, {work_.tokens});
    access::raw(batch.dropout_keys) = allocate(place, dtype::i64, {work_.tokens});
    batch.lengths = {work_.tokens};
    return batch;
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
  detail::require(work.image_tokens <= work.tokens && work.largest_image <= work.image_tokens &&
                      work.largest_image >= (work.image_tokens == 0 ? 0 : 1),
                  "decoder_costs: a micro-batch of ", work.tokens, " tokens cannot have ",
                  work.image_tokens, " of images, and ", work.largest_image, " of the largest");
  detail::require(work.optimizer_shards >= 1, "decoder_costs: optimizer_shards must be at least 1");
  return detail::decoder_estimate(weights, weights.resolve(options), work).model();
}

}  // namespace berth
