// The estimate of a decoder's memory and time. A family's parts are measured in dry runs, and the
// embedding lookup and the loss are calculated. Tests compare the sum with real peaks.
#pragma once

#include <berth/detail/backend/kernels/split_loss.hpp>
#include <berth/loss/detail/workspace.hpp>
#include <berth/models/costs.hpp>
#include <berth/models/detail/part_sizes.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth {
namespace detail {

class decoder_estimate : part_sizes {
 public:
  /// `options` are resolved.
  BERTH_LAZY decoder_estimate(const model_weights& weights, decoder_options options,
                              const decoder_workload& work)
      : part_sizes(weights, std::move(options), work.type, work.optimizer_shards,
                   work.eight_bit_moments),
        work_(work) {}

  BERTH_LAZY model_cost model() {
    model_cost out{.embedding = embedding(),
                   .head = head(),
                   .tied = ends_.tied,
                   // The blocks and the head get a copy each. A tied head shares the original.
                   .side_bytes = (ends_.tied ? 1 : 2) * (floats(5) + 16),
                   .micro_batches = work_.micro_batches};
    if (splits_head()) {
      out.head_shard = head_shard();
      // The last stage has two more copies, and a sharded lookup keeps its ids on every device.
      out.side_bytes = (ends_.tied ? 4 : 3) * (floats(5) + 16);
    }
    if (config_.images) out.tower = tower();
    // The embedding's parts and the tower may be gathered together.
    std::size_t first_slots = out.embedding.slots + (out.tower ? out.tower->slots : 0);
    if (family_->hooks().embedding) {
      const part_cost own = own_embedding();
      first_slots += own.slots;
      out.embedding += own;
    }
    if (family_->hooks().final_norm) out.head += own_final_norm();
    // The final norm then has two micro-batches in flight, and gets a gradient from each shard.
    if (splits_head())
      out.head.activations = 2 * out.head.activations + work_.devices * states(config_.hidden);
    for (i64 index = 0; index < config_.blocks; ++index) {
      out.passed.push_back(passed_bytes());
      out.blocks.push_back(block(index));
    }
    out.passed.push_back(passed_bytes());
    if (shards_weights() && !out.blocks.empty()) {
      // The blocks keep their slots while an end runs.
      const std::size_t slots = std::ranges::max(out.blocks, {}, &part_cost::slots).slots;
      out.embedding.slots = first_slots + slots;
      out.head.slots += slots;
    }
    if (out.head_shard) out.head_shard->time += waiting_for_shards(out.blocks);
    out.boundary = states(config_.hidden);
    out.each_device = {
        .weights = small_tensors(),
        .activations = floats(rotary_width()) + own_context_,
        .scratch = 2 * (out.boundary + std::ranges::max(out.passed)) + floats(long_rotary_width())};
    // M-RoPE's three axes of positions, and one axis's part of the table.
    if (work_.image_tokens > 0) out.each_device.scratch += floats(6 + config_.head_size);
    count_offloading(out);
    return out;
  }

 private:
  void count_offloading(model_cost& out) const {
    // Multiply-adds in the time that a byte takes at 25 GB/s, on an H100.
    constexpr double fastest = 15000;
    out.copy_time = multiply_adds_per_copied_byte;
    out.group = options_.offload.group;
    for (part_cost& each : out.blocks) {
      // The forward pass, at least a third of the time, should hide the next block's copy.
      const double hiding = fastest *
                            static_cast<double>(std::max(each.host_weights, each.gathered)) /
                            larger(each.time / 3, 1.0);
      if (options_.offload.group == 1)
        out.group = std::max(out.group, static_cast<std::size_t>(std::ceil(hiding)));
      if (!options_.offload.activations) continue;
      constexpr std::size_t page = pinned_pool::usual_page;
      each.activations -= std::min(each.activations, states(config_.hidden));
      each.scratch += states(config_.hidden);
      each.host_activations = (states(config_.hidden) + page - 1) / page * page;
    }
    // The last block's input, which stays, and later the one that is prefetched.
    if (options_.offload.activations) out.each_device.activations += states(config_.hidden);
  }

  /// So many values for each token of a micro-batch.
  std::size_t states(i64 width) const { return elements(work_.tokens * width); }
  std::size_t floats(i64 width) const { return size(4 * work_.tokens * width); }

  /// The nodes at both ends of a part's graph. A frozen tower has none.
  struct graph_ends {
    std::shared_ptr<node> input;
    std::vector<std::shared_ptr<node>> outputs;
  };

  /// Measures a part that turns `x` into the next block's input. `x` has no hidden states yet.
  BERTH_LAZY void measure_passing(part_cost& out, counting_device& place,
                                  const parameter_list& parameters, const activations& x,
                                  const std::function<activations(const activations&)>& part) {
    std::size_t added = 0;  // the new tensors, which any later block may keep
    measure(out, place, parameters, [&] {
      activations inputs = x;
      inputs[0] = allocate(place, work_.type, {work_.tokens, config_.hidden});
      for (variable& each : inputs) {
        if (each.value && is_floating(each.value.type)) each = make_leaf(each.value);
      }
      const activations y = part(inputs);
      passed_ = passed_in(y);
      graph_ends graph{inputs[0].origin, {y[0].origin}};
      added = 0;
      for (std::size_t i = 1; i < y.size(); ++i) {
        if (!is_new(y[i], inputs[i])) continue;
        graph.outputs.push_back(y[i].origin);
        added += y[i].value.memory->bytes();
      }
      return graph;
    });
    out.activations += added;
  }

  std::size_t passed_bytes() const { return size(work_.tokens) * bytes_per_token(passed_); }

  BERTH_LAZY part_cost block(i64 index) {
    const auto dry = dry_run_on(work_.kind, work_.longest);
    part_cost out;
    const auto run = load_block(*dry, out, index);
    const any_tokens batch = tokens_on(*dry);
    block_context context = run->context_for(batch);
    const router_watch routers(1);
    measure_passing(out, *dry, run->parameters, inputs_on(*dry, passed_, work_.tokens),
                    [&](const activations& x) { return run->block(0, x, context); });
    if (!context.own) return out;
    const erased_device_scope scope(*dry);
    const std::size_t before = dry->memory().in_use;
    dry->reset_peak();
    context.own = family_->make_context(batch);
    own_context_ = dry->memory().peak - before;
    return out;
  }

  BERTH_LAZY part_cost own_embedding() {
    const auto dry = dry_run_on(work_.kind, work_.longest);
    part_cost out;
    std::vector<loaded_tensor> tensors;
    const auto loaded = load(*dry, out, [&](layer_source& from) {
      auto part = family_->make_embedding(from);
      tensors = from.loaded;
      return part;
    });
    count_shards(out, block_weights(tensors));
    const any_tokens batch = tokens_on(*dry);
    measure_passing(out, *dry, loaded.second, inputs_on(*dry, {}, work_.tokens),
                    [&](const activations& x) { return loaded.first(x[0], batch); });
    return out;
  }

  BERTH_LAZY part_cost own_final_norm() const {
    const auto dry = dry_run_on(work_.kind, work_.longest);
    part_cost out;
    const auto loaded =
        load(*dry, out, [&](layer_source& from) { return family_->make_final_norm(from); });
    measure(out, *dry, loaded.second, [&] {
      const variable x = make_leaf(allocate(*dry, work_.type, {work_.tokens, config_.hidden}));
      return graph_ends{x.origin, {loaded.first(x).origin}};
    });
    return out;
  }

  BERTH_LAZY part_cost tower() const {
    const auto dry = dry_run_on(work_.kind, std::nullopt);
    part_cost out;
    const tower_run run = load_tower(*dry, out);
    count_shards(out, block_weights(run.loaded));
    const any_tokens batch = images_on(*dry, work_.image_tokens, work_.largest_image);
    measure(out, *dry, run.parameters, [&] {
      return graph_ends{nullptr, {batch.images.empty() ? nullptr : run(batch).origin}};
    });
    if (batch.images.empty()) return out;
    // The features and the text, both together, and the result; or the gradient of both in float.
    out.activations += floats(1);
    out.scratch = std::max(out.scratch, states(4 * config_.hidden) + floats(2 * config_.hidden));
    return out;
  }

  void measure(part_cost& out, counting_device& place, const parameter_list& parameters,
               const std::function<graph_ends()>& forward) const {
    for (const parameter& each : parameters)
      out += trained(each.shape().elements(), access::of(each).value.type);
    const recording_scope on(true);
    const scoped_value adapted(pass_context::current().adapters, true);
    const auto in_use = [&] { return place.memory().in_use; };
    // Returns the bytes that are in use between forward and backward, without the outputs.
    const auto pass = [&] {
      const graph_ends graph = forward();
      const std::size_t kept = in_use();
      std::vector<array> gradients;  // held, since a part cannot count on reusing them
      pending_gradients pending;
      for (const auto& end : graph.outputs) {
        if (end)
          add_pending(pending, end,
                      gradients.emplace_back(allocate(place, end->type, end->extents)),
                      graph.input.get());
      }
      propagate_pending(pending, graph.input.get());
      return kept;
    };
    const std::size_t without_gradients = in_use();
    pass();  // the gradients stay for the rest of the step
    const std::size_t idle = in_use();
    out.gradients = std::max(out.gradients, idle - without_gradients);
    if (out.gathered > 0 && options_.full) {
      out.gradients = 0;
      for (const parameter& each : parameters)
        out.gradients += size(4 * share_of(each.shape().elements()));
    }
    place.reset_peak();
    place.multiply_adds = 0;
    out.activations = pass() - idle;
    out.scratch = std::max(out.scratch, place.memory().peak - idle - out.activations);
    out.time = place.multiply_adds;
  }

  any_tokens tokens_on(device& place) const {
    any_tokens batch = batch_on(place, {work_.tokens});
    access::raw(batch.dropout_keys) = allocate(place, dtype::i64, {work_.tokens});
    return batch;
  }

  BERTH_LAZY part_cost embedding() const {
    part_cost out;
    if (!ends_.tied || !splits_head()) out = end_matrix(ends_.embedding, ends_.trains_embedding);
    out.scratch += states(config_.hidden) * (config_.embedding_scale == 1 ? 1 : 2) + floats(3);
    return out;
  }

  bool splits_head() const { return options_.split_head && work_.devices > 1; }

  /// With the final norm. Of a split head, only that.
  BERTH_LAZY part_cost head() const {
    part_cost out = plain(config_.hidden, options_.full);
    out.activations = states(2 * config_.hidden) + floats(1);
    // The terms of a trained norm's gradient, and their partial sums.
    std::size_t temporary = options_.full ? floats(config_.hidden * 33 / 32 + 1) : 0;
    if (splits_head()) {
      temporary = std::max(temporary, floats(config_.hidden));  // the sum of the shards' gradients
    } else {
      if (!ends_.tied) out += end_matrix(ends_.head, ends_.trains_head);
      temporary = std::max(temporary, loss_workspace(ends_.extents[0]));
      out.time = loss_time(ends_.extents[0]);
    }
    out.scratch +=
        states(config_.hidden) * (config_.logit_scale == 1 ? 1 : 2) + floats(4) + temporary;
    return out;
  }

  /// The largest shard of a split head.
  part_cost head_shard() const {
    const std::string& end = ends_.tied ? ends_.embedding : ends_.head;
    part_cost out = end_shard(end, ends_.trains_head, work_.devices);
    const i64 rows = shard_rows_of(end, work_.devices);
    // Its copy of the hidden states, and the gradient of a lookup, wait while blocks run.
    out.activations =
        states(config_.hidden) * (ends_.tied && ends_.trains_head ? 2 : 1) + floats(1) + 16;
    // The gradient of the hidden states, and the rows' statistics from all shards.
    const auto summaries = static_cast<i64>((work_.devices + 2) * (sizeof(shard_summary) / 4 + 1));
    out.scratch += states(config_.hidden) + floats(4 + summaries) + loss_workspace(rows);
    out.time = loss_time(rows);
    return out;
  }

  /// The time in which a split head keeps a device idle: its collectives' latency, and the copies
  /// of the hidden states as far as a pass over blocks does not hide them.
  double waiting_for_shards(const std::vector<part_cost>& blocks) const {
    constexpr double latency = 2.5e9;  // 50 microseconds at 100 TFLOP/s
    const auto devices = static_cast<double>(work_.devices);
    double pass = 0;
    for (const part_cost& each : blocks) pass += each.time / devices / 3;
    const double copies =
        multiply_adds_per_copied_byte * (devices - 1) * static_cast<double>(states(config_.hidden));
    return devices * latency + 2 * std::max(copies - pass, 0.0) + (ends_.tied ? copies : 0);
  }

  /// The logits, the gradient of the hidden states, and perhaps the head's own.
  double loss_time(i64 vocabulary) const {
    return (ends_.trains_head ? 3 : 2) * static_cast<double>(work_.counted) *
           static_cast<double>(vocabulary * config_.hidden);
  }

  std::size_t loss_workspace(i64 vocabulary) const {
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
    return workspace;
  }

  decoder_workload work_;
  passed_tensors passed_;        ///< the outputs of the latest part
  std::size_t own_context_ = 0;  ///< bytes per micro-batch
};

}  // namespace detail

BERTH_OUT_OF_LINE model_cost decoder_costs(const model_weights& weights,
                                           const decoder_options& options,
                                           const decoder_workload& work) {
  detail::require(work.counted >= 0 && work.counted <= work.tokens && work.longest >= 0 &&
                      work.longest <= work.tokens,
                  "decoder_costs: a micro-batch of ", work.tokens, " tokens cannot have ",
                  work.counted, " that count and a sequence of ", work.longest);
  detail::require(work.image_tokens <= work.tokens && work.largest_image <= work.image_tokens &&
                      work.largest_image >= (work.image_tokens == 0 ? 0 : 1),
                  "decoder_costs: a micro-batch of ", work.tokens, " tokens cannot have ",
                  work.image_tokens, " of images, and ", work.largest_image, " of the largest");
  detail::require(work.optimizer_shards >= 1, "decoder_costs: optimizer_shards must be at least 1");
  return detail::decoder_estimate(weights, weights.resolve(options), work).model();
}

}  // namespace berth
