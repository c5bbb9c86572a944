// Loading a decoder, and its stages.
#pragma once

#include <berth/models/detail/decoder_core.hpp>
#include <berth/models/detail/model_ends.hpp>
#include <berth/models/detail/offload.hpp>
#include <berth/models/detail/sharded_weights.hpp>
#include <berth/models/detail/split_head.hpp>
#include <berth/models/objective.hpp>
#include <berth/nn/detail/final_gemm.hpp>
#include <berth/nn/detail/parameter_finder.hpp>
#include <berth/nn/embedding.hpp>
#include <berth/nn/recompute.hpp>
#include <berth/nn/rope.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/detail/graph.hpp>

#include <numeric>

namespace berth::detail {

BERTH_OUT_OF_LINE block_run::block_run(layer_source source,
                                       std::shared_ptr<const configured_family> configured,
                                       i64 first, i64 end, bool recompute,
                                       const weight_keeper& keep)
    : family(std::move(configured)),
      place(&source.place()),
      first_block(first),
      recomputes(recompute),
      offload(source.options().offload),
      input_pool(offload.activations ? std::make_shared<pinned_pool>(*place) : nullptr) {
  std::vector<std::shared_ptr<streamed_weights>> streamed;
  for (i64 index = first; index < end; ++index) {
    const double before = source.cost;
    blocks.push_back(family->make_block(source, index));
    block_costs.push_back(source.cost - before);
    block_weights own(std::exchange(source.loaded, {}));
    const auto manager = keep && !own.empty() ? keep(std::move(own)) : nullptr;
    if (manager) streamed.push_back(manager);
    managers.push_back(manager);
  }
  streamed_weights::link(streamed);
  parameters = std::move(source.parameters);
  cost = source.cost;
  const erased_device_scope scope(*place);
  const auto uploaded = [](const std::vector<float>& values) {
    return values.empty() ? tensor<float, erased_device>{}
                          : from_vector<float, erased_device>(values);
  };
  const auto on_device = [&](const rope_settings& settings) {
    return rope_frequencies{&settings, uploaded(settings.frequencies),
                            uploaded(settings.long_frequencies)};
  };
  rope = on_device(family->config().rope);
  if (const auto& own = family->config().window_rope) window_rope = on_device(*own);
}

BERTH_LAZY inline tensor<float, erased_device> rotary_table_for(
    const block_run::rope_frequencies& rope, const any_tokens& batch,
    const std::vector<bool>& is_long) {
  if (!rope.usual.has_value()) return {};
  const rope_settings& settings = *rope.settings;
  auto table = batch.images.empty() || settings.sections.empty()
                   ? rotary_table(batch.positions, rope.usual)
                   : rotary_table(three_axis_positions(batch), rope.usual, settings.sections);
  const array& values = access::of(table).value;
  for (auto end = is_long.begin(); rope.long_rope.has_value();) {
    const auto start = std::find(end, is_long.end(), true);
    end = std::find(start, is_long.end(), false);
    if (start == end) break;
    const i64 first = start - is_long.begin(), count = end - start;
    const auto part = rotary_table(slice(batch.positions, 0, first, first + count), rope.long_rope);
    assign(sliced(values, 0, first, count), access::of(part).value);
  }
  if (settings.scale != 1) map_into(values, formula::multiply, values, settings.scale);
  return table;
}

BERTH_OUT_OF_LINE block_context block_run::shared_context(const any_tokens& batch,
                                                          const std::vector<bool>& is_long) const {
  block_context context;
  context.rotary = rotary_table_for(rope, batch, is_long);
  context.window_rotary = rotary_table_for(window_rope, batch, is_long);
  context.dropout_keys = batch.dropout_keys;
  context.lengths = batch.lengths;
  context.loss_scale = batch.loss_scale;
  if (input_pool) context.latest_input = std::make_shared<std::weak_ptr<offloaded_input>>();
  return context;
}

/// LongRoPE is chosen for each sequence, so that no result depends on how sequences are batched.
BERTH_OUT_OF_LINE block_context block_run::context_for(const any_tokens& batch) const {
  std::vector<bool> is_long;
  if (const i64 original = family->config().rope.original_context; original > 0) {
    for (const i64 length : batch.lengths)
      is_long.insert(is_long.end(), static_cast<std::size_t>(length), length > original);
  }
  block_context context = shared_context(batch, is_long);
  const erased_device_scope scope(*place);
  context.own = family->make_context(batch);
  return context;
}

/// A checkpointed block that passes one tensor. `recomputed` calls it once for its result, and then
/// for its graph alone, when it skips the final GEMM.
class repeated_block {
 public:
  BERTH_LAZY repeated_block(std::shared_ptr<const block_function> block, block_context context)
      : block_(std::move(block)), context_(std::move(context)) {}

  BERTH_LAZY variable operator()(const variable& x) const {
    const auto run = [&]() -> variable { return (*block_)({x}, context_)[0]; };
    if (*final_layer_) {
      const final_gemm skipping(*final_layer_);
      if (variable graph = run(); skipping.harmless_to(graph)) return graph;
    }
    const final_gemm watch;
    variable y = run();
    *final_layer_ = watch.maker_of(y);
    return y;
  }

 private:
  std::shared_ptr<const block_function> block_;
  block_context context_;
  /// Found by the first call, and shared among copies.
  std::shared_ptr<std::optional<int>> final_layer_ = std::make_shared<std::optional<int>>();
};

BERTH_LAZY inline variable activation_as(const variable& x, dtype type) {
  if (x.value.type == type) return x;
  return record("cast", as_type(x.value, type), {x.origin},
                [](const array& gradient, gradient_sink& inputs) { inputs.add(0, gradient); });
}

/// The tensors at `chosen`, flattened and concatenated; in float if their types differ.
BERTH_LAZY inline variable packed_together(const activations& all,
                                           const std::vector<std::size_t>& chosen) {
  if (chosen.size() == 1) return all[chosen[0]];
  const bool mixed = std::ranges::any_of(
      chosen, [&](std::size_t i) { return all[i].value.type != all[0].value.type; });
  std::vector<variable> flat;
  flat.reserve(chosen.size());
  for (const std::size_t i : chosen)
    flat.push_back(reshape_variable(mixed ? activation_as(all[i], dtype::f32) : all[i], {-1}));
  return concatenate_variables(flat, 0);
}

/// A checkpointed block that passes several tensors. `recomputed` has one input and one output, so
/// the other inputs are captured, and the differentiable outputs are packed into one.
BERTH_LAZY inline activations recomputed_together(std::shared_ptr<const block_function> block,
                                                  const activations& x,
                                                  const block_context& context,
                                                  const std::function<array()>& kept) {
  struct first_run {
    activations outputs;
    std::vector<std::size_t> packed{};
  };
  const auto first = std::make_shared<first_run>();
  activations captured = x;
  captured[0] = {};
  const auto part = [first, captured, context, run = std::move(block)](const variable& hidden) {
    activations inputs = captured;
    inputs[0] = hidden;
    const activations outputs = (*run)(inputs, context);
    if (first->packed.empty()) {
      first->outputs = outputs;
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        if (i == 0 || (is_new(outputs[i], inputs[i]) && is_floating(outputs[i].value.type)))
          first->packed.push_back(i);
      }
    }
    return packed_together(outputs, first->packed);
  };
  const variable whole = recomputed(part, x[0], kept);
  activations y = std::move(first->outputs);
  i64 end = 0;
  for (const std::size_t i : first->packed) {
    const array like = y[i].value;
    const i64 start = std::exchange(end, end + like.elements());
    y[i] = first->packed.size() == 1
               ? whole
               : activation_as(reshape_variable(slice_variable(whole, 0, start, end), like.extents),
                               like.type);
  }
  return y;
}

BERTH_OUT_OF_LINE activations block_run::recomputed_block(std::size_t index, const activations& x,
                                                          const block_context& context) const {
  std::shared_ptr<offloaded_input> input;
  std::function<array()> kept;
  if (input_pool) {
    // Backward starts with the last block, so there would be no time to fetch its input.
    input = std::make_shared<offloaded_input>(
        x[0].value, index + 1 < blocks.size() ? input_pool : nullptr, *context.latest_input);
    *context.latest_input = input;
    kept = [input] { return input->take(); };
  }
  const std::shared_ptr<const block_function> own(shared_from_this(), &blocks[index]);
  activations y = x.size() > 1 ? recomputed_together(own, x, context, kept)
                               : activations{recomputed(repeated_block(own, context), x[0], kept)};
  if (input) input->release_earlier();
  return y;
}

BERTH_OUT_OF_LINE activations block_run::block(std::size_t index, const activations& x,
                                               const block_context& context) const {
  weight_lease lease(managers[index]);
  const scoped_value tiles(pass_context::current().tile_tokens,
                           offload.activations ? offload.tile_tokens : 0);
  activations y =
      recomputes && recording() ? recomputed_block(index, x, context) : blocks[index](x, context);
  for (variable& each : y) each = lease.keep_for_backward(std::move(each));
  return y;
}

BERTH_OUT_OF_LINE variable block_run::operator()(const variable& hidden,
                                                 const any_tokens& batch) const {
  require(
      family->hooks().tensors == 1,
      "decoder_stage: this family passes several tensors between its blocks; use make_pipeline");
  const block_context context = context_for(batch);
  activations x{hidden};
  for (std::size_t i = 0; i < blocks.size(); ++i) x = block(i, x, context);
  return x[0];
}

BERTH_LAZY inline std::vector<i64> checked_split(std::vector<i64> counts, i64 blocks, i64 devices) {
  if (counts.empty()) {
    for (i64 i = 0; i < devices; ++i)
      counts.push_back(blocks / devices + (i < blocks % devices ? 1 : 0));
  }
  const i64 sum = std::accumulate(counts.begin(), counts.end(), i64{0});
  require(std::ssize(counts) == devices && sum == blocks && std::ranges::min(counts) >= 0,
          "decoder: the split has ", counts.size(), " parts with ", sum, " blocks, but there are ",
          devices, " devices and ", blocks, " blocks");
  return counts;
}

BERTH_OUT_OF_LINE std::shared_ptr<const decoder_core> decoder_core::load(
    const model_weights& weights, const decoder_options& options, dtype type,
    const std::vector<device*>& places) {
  const decoder_config& config = weights.config();
  const std::vector<i64> counts = checked_split(options.blocks, config.blocks, std::ssize(places));
  const decoder_options resolved = weights.resolve(options);
  const auto source_on = [&](device* place) {
    return layers_from(weights, *place, type, resolved);
  };
  const model_ends ends(weights, resolved);
  const auto load_end = [&](parameter_list& list, const std::vector<device*>& holders,
                            const std::string& name, bool trained) {
    std::vector<weight_data> shards = ends.read(holders, type, name);
    if (!trained) return shards;
    std::vector<variable> leaves;
    leaves.reserve(shards.size());
    for (weight_data& each : shards) leaves.push_back(each.plain = make_leaf(each.plain.value));
    if (leaves.size() == 1)
      list.push_back(access::typed<parameter>(name, leaves[0]));
    else
      list_parts(list, name, leaves, ends.extents, 0);
    return shards;
  };
  auto core = std::make_shared<decoder_core>();
  core->family = access::of(weights);
  core->vocabulary = ends.extents[0];
  core->tied = ends.tied && !options.split_head;
  const std::vector<device*> head_places =
      options.split_head ? places : std::vector{core->tied ? places.front() : places.back()};
  core->adapts_ends_ = resolved.lora && (ends.trains_embedding || ends.trains_head);
  weight_sharder sharder(resolved, type, *places.front());
  // The devices have their shares of a split end already.
  const auto shard_end = [&](std::vector<stage_weights>& stage, const std::vector<weight_data>& end,
                             bool read_in_backward) {
    const variable& plain = end[0].plain;
    if (end.size() == 1)
      sharder.add(stage, {{"", plain.value.memory, end[0].packed, plain.origin != nullptr}},
                  read_in_backward);
  };

  if (config.images) {
    core->tower.emplace(source_on(places.front()), *core->family, resolved.recompute);
    core->parameters = core->tower->parameters;
    sharder.add(core->embedding_weights_, core->tower->loaded, !core->parameters.empty());
  }
  layer_source start = source_on(places.front());
  core->table_ = load_end(start.parameters, ends.tied ? head_places : std::vector{places.front()},
                          ends.embedding, ends.trains_embedding);
  shard_end(ends.tied ? core->head_weights_ : core->embedding_weights_, core->table_, ends.tied);
  for (const stage_weights& each : core->head_weights_)
    core->embedding_weights_.push_back({each.part, false});
  core->enter = core->family->make_embedding(start);
  core->enter_cost_ = start.cost;
  append(core->parameters, start.parameters);
  sharder.add(core->enter_weights_, start.loaded, !core->parameters.empty());
  weight_keeper keep;
  if (sharder.active())
    keep = [&](block_weights own) { return sharder.block(std::move(own)); };
  else if (resolved.offload.weights)
    keep = [](block_weights own) { return std::make_shared<offloaded_weights>(std::move(own)); };
  i64 first = 0;
  for (std::size_t i = 0; i < places.size(); first += counts[i++]) {
    core->runs.push_back(std::make_shared<block_run>(source_on(places[i]), core->family, first,
                                                     first + counts[i], resolved.recompute, keep));
    append(core->parameters, core->runs.back()->parameters);
  }
  layer_source end = source_on(head_places.back());
  core->norm_ = core->family->make_final_norm(end);
  core->head =
      ends.tied ? core->table_ : load_end(end.parameters, head_places, ends.head, ends.trains_head);
  append(core->parameters, end.parameters);
  if (!ends.tied) shard_end(core->head_weights_, core->head, true);
  core->sharded = std::move(sharder.parts);
  for (const auto& each : core->sharded) each->list_shards(core->parameters);
  return core;
}

BERTH_LAZY inline variable times_constant(const variable& x, float scale) {
  if (scale == 1) return x;
  return record("scale", map(formula::multiply, x.value, scale), {x.origin},
                [scale](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, map(formula::multiply, gradient, scale));
                });
}

BERTH_OUT_OF_LINE std::vector<variable> decoder_core::lookups(const array& ids) const {
  const i64 padding_id = family->config().padding_id.value_or(-1);
  if (table_.size() == 1) return {embed_variable(table_[0].plain, ids, padding_id)};
  std::vector<variable> terms;
  terms.reserve(table_.size());
  while (terms.size() < table_.size())
    terms.push_back(lookup_term(table_, terms.size(), ids, padding_id));
  return terms;
}

BERTH_OUT_OF_LINE variable decoder_core::scaled_sum(const std::vector<variable>& lookups) const {
  float scale = family->config().embedding_scale;  // transformers rounds it to the element type
  if (lookups[0].value.type == dtype::bf16) scale = static_cast<float>(bf16(scale));
  if (lookups[0].value.type == dtype::f16) scale = static_cast<float>(f16(scale));
  return times_constant(sum_of_lookups(lookups), scale);
}

BERTH_OUT_OF_LINE variable decoder_core::embed(const array& ids) const {
  return scaled_sum(lookups(ids));
}

BERTH_OUT_OF_LINE variable decoder_core::embed(const any_tokens& batch) const {
  return embed(batch, [&] { return embed(access::of(batch.ids).value); });
}

BERTH_OUT_OF_LINE variable decoder_core::embed(const any_tokens& batch,
                                               const std::function<variable()>& text) const {
  if (batch.images.empty()) {
    // If only the tower is trained, a batch without images still needs a graph.
    const bool only_tower =
        tower && !parameters.empty() && tower->parameters.size() == parameters.size();
    return only_tower && recording() ? make_leaf(text().value) : text();
  }
  require(tower.has_value(), "decoder: the batch has images, but the model has no tower");
  const variable features = tower.value()(batch);
  return with_images(text(), features, batch.images);
}

BERTH_OUT_OF_LINE variable decoder_core::final_norm(const variable& x) const {
  require(pass_context::current().adapters || !adapts_ends_,
          "without_adapters: modules_to_save has replaced the embedding or the head, so the base "
          "model is gone; load it as a second decoder");
  return times_constant(norm_(x), family->config().logit_scale);  // cheaper than scaling the logits
}

/// `batch` is an `any_tokens` if the site fetches it.
using decoder_step = std::function<stage_result(const stage_result& input, const void* batch)>;

BERTH_LAZY inline erased_stage stage_of(const stage_site& site, double cost, decoder_step step) {
  return {.place = site.place,
          .cost = cost,
          .stage = erase_value(std::move(step)),
          .fetch = site.fetch,
          .call = [](const void* own, const stage_result& input, const void* batch) {
            return (*static_cast<const decoder_step*>(own))(input, batch);
          }};
}

BERTH_LAZY inline stage_result passing_on(activations tensors, erased_value context = {}) {
  stage_result result;
  result.tensors = std::move(tensors);
  result.whole = std::move(context);
  return result;
}

BERTH_OUT_OF_LINE stage_list decoder_core::with_embedding(const stage_list& earlier,
                                                          std::span<const stage_site> sites) const {
  stage_list list = earlier;
  if (table_.size() > 1) {
    const auto look_up = [core = shared_from_this()](const stage_result&, const void* batch) {
      return passing_on(
          core->lookups(access::of(static_cast<const any_tokens*>(batch)->ids).value));
    };
    list.stages.push_back(stage_of(sites[0], 0, look_up));
    list.stages.back().collective = true;
  }
  const auto call = [](const void* own, const stage_result& input, const void* tokens) {
    const auto& core = *static_cast<const decoder_core*>(own);
    const auto& batch = *static_cast<const any_tokens*>(tokens);
    return stage_result(core.table_.size() == 1 ? core.embed(batch) : core.embed(batch, [&] {
      return core.scaled_sum(input.tensors);
    }));
  };
  erased_stage stage{sites[0].place, 0, shared_from_this(), sites[0].fetch, call};
  stage.weights = embedding_weights_;
  if (!tower) return {list, std::move(stage)};
  stage.costs_for = [](const void* core, const void* batch) {
    return static_cast<const decoder_core*>(core)->tower.value().costs_for(
        *static_cast<const any_tokens*>(batch));
  };
  stage.backward_pieces = 32;  // about a block of the tower each
  return {list, std::move(stage)};
}

/// Each block is a step of its own, so that the host can launch work on another device between two.
/// The blocks' context passes from step to step beside the activations.
BERTH_OUT_OF_LINE stage_list decoder_core::with_blocks(const stage_list& earlier,
                                                       std::span<const stage_site> sites) const {
  stage_list list = earlier;
  for (std::size_t d = 0; d < runs.size(); ++d) {
    const auto start = [core = shared_from_this(), d](const stage_result& input,
                                                      const void* tokens) {
      const any_tokens& batch = *static_cast<const any_tokens*>(tokens);
      return passing_on(d == 0 ? core->enter(input.tensors[0], batch) : input.tensors,
                        erase_value(core->runs[d]->context_for(batch)));
    };
    list.stages.push_back(stage_of(sites[d], d == 0 ? enter_cost_ : 0, start));
    list.stages.back().group = runs[d]->offload.group;
    if (d == 0) list.stages.back().weights = enter_weights_;

    const stage_site without_batch{sites[d].place, nullptr};
    for (std::size_t i = 0; i < runs[d]->blocks.size(); ++i) {
      const auto step = [run = runs[d], i](const stage_result& input, const void*) {
        const auto* context = static_cast<const block_context*>(input.whole.get());
        return passing_on(run->block(i, input.tensors, *context), input.whole);
      };
      list.stages.push_back(stage_of(without_batch, runs[d]->block_costs[i], step));
      if (auto part = std::dynamic_pointer_cast<collective_weights>(runs[d]->managers[i]))
        list.stages.back().weights = {{std::move(part)}};
    }

    const bool to_head = d + 1 == runs.size();  // which takes only the hidden states
    device* next = &sites[to_head ? (tied ? 0 : d) : d + 1].place();
    const auto send = [next, to_head](const stage_result& input, const void*) {
      activations sent(to_head ? 1 : input.tensors.size());
      for (std::size_t i = 0; i < sent.size(); ++i) sent[i] = transferred(*next, input.tensors[i]);
      return passing_on(std::move(sent));
    };
    list.stages.push_back(stage_of(without_batch, 0, send));
  }
  return list;
}

BERTH_OUT_OF_LINE variable decoder_core::hidden_states(std::span<const stage_site> sites,
                                                       const void* batch) const {
  require(
      sharded.empty(),
      "hidden_states: with shard_weights, only a pipeline gathers the weights; use make_pipeline");
  stage_result result;
  for (const erased_stage& each : with_blocks(with_embedding({}, sites), sites).stages)
    result = each.call(each.stage.get(), result,
                       each.fetch != nullptr ? each.fetch(batch).get() : batch);
  return final_norm(result.tensors[0]);
}

BERTH_OUT_OF_LINE weight_data decoder_core::head_on(device& place) const {
  require(!splits_head() && sharded.empty(),
          "head_on: with split_head or shard_weights, no device has the whole head");
  const weight_data& own = head[0];
  if (own.packed) return {{}, moved_to(place, own.packed)};
  return {transferred(place, own.plain), nullptr};
}

BERTH_OUT_OF_LINE stage_list decoder_core::reading_head(stage_list list) const {
  list.stages.back().weights = head_weights_;
  return list;
}

inline const char* operation_of(const head_request& request) {
  return request.log_probs ? "token_log_probs" : "linear_cross_entropy";
}

inline void complete(loss_settings& settings, const head_request& request, std::size_t shard,
                     const void* batch) {
  // A pipeline that ends with a loss starts its backward pass from that very loss.
  settings.accumulate_into_grad = !request.log_probs && pass_context::current().last_stage;
  if (request.adjust) request.adjust(settings, shard, batch);
}

BERTH_OUT_OF_LINE stage_list decoder_core::with_head(const stage_list& earlier,
                                                     const stage_site& site,
                                                     const head_request& request) const {
  const float softcap = family->config().logit_softcap;
  const auto core = shared_from_this();
  if (!splits_head()) {
    const auto step = [=](const stage_result& input, const void* batch) {
      const auto [given, options] = request.operands(batch);
      loss_settings settings(operation_of(request), capped(options, softcap));
      complete(settings, request, 0, batch);
      const variable hidden = core->final_norm(input.tensors[0]);
      const head_source matrix = head_from(core->head[0], hidden.value.type);
      const array& labels = access::of(given).value;
      return stage_result(request.finish(request.log_probs
                                             ? log_probabilities(hidden, matrix, labels, settings)
                                             : fused_loss(hidden, matrix, labels, settings),
                                         batch));
    };
    return reading_head({earlier, stage_of(site, head_cost(), step)});
  }
  // The operands leave with the last blocks' forward pass, so that their copies overlap other work.
  const auto send = [=](const stage_result& input, const void* batch) {
    const auto [labels, options] = request.operands(batch);
    std::vector<loss_shard> shards =
        loss_shards(core->final_norm(input.tensors[0]), core->head, access::of(labels).value,
                    {operation_of(request), capped(options, softcap)});
    activations hidden;
    for (const loss_shard& each : shards) hidden.push_back(each.input);
    return passing_on(std::move(hidden), erase_value(std::move(shards)));
  };
  const auto score = [request](const stage_result& input, const void* batch) {
    auto shards = *static_cast<const std::vector<loss_shard>*>(input.whole.get());
    for (std::size_t i = 0; i < shards.size(); ++i) complete(shards[i].settings, request, i, batch);
    return stage_result(request.finish(loss_of_shards(shards, request.log_probs), batch));
  };
  stage_list list(earlier, stage_of(site, 0, send));
  list.stages.push_back(stage_of(site, head_cost(), score));
  list.stages.back().collective = true;
  return list;
}

BERTH_OUT_OF_LINE stage_list decoder_core::with_next_token_loss(
    const stage_list& earlier, std::span<const stage_site> sites) const {
  const auto operands = [](const void* tokens) {
    const any_tokens& batch = *static_cast<const any_tokens*>(tokens);
    return std::pair(batch.targets, options_for(batch));
  };
  const auto finish = [home = &sites.front().place()](const variable& loss, const void*) {
    return transferred(*home, loss);
  };
  return with_head(earlier, tied ? sites.front() : sites.back(), {false, operands, finish});
}

}  // namespace berth::detail
