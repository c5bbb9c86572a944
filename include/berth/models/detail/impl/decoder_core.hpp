// Loading a decoder, and its stages.
#pragma once

#include <berth/models/detail/decoder_core.hpp>
#include <berth/models/detail/model_ends.hpp>
#include <berth/models/detail/next_token.hpp>
#include <berth/nn/detail/last_product.hpp>
#include <berth/nn/embedding.hpp>
#include <berth/nn/recompute.hpp>
#include <berth/nn/rope.hpp>
#include <berth/parallel/detail/last_stage.hpp>
#include <berth/tensor/detail/graph.hpp>

#include <numeric>

namespace berth::detail {

BERTH_OUT_OF_LINE erased_value tokens_on(device& place, any_tokens batch) {
  for (variable* each : {&access::raw(batch.ids), &access::raw(batch.targets),
                         &access::raw(batch.positions), &access::raw(batch.dropout_keys),
                         &access::raw(batch.n_items), &access::raw(batch.loss_scale)})
    *each = transferred(place, *each);
  return erase_value(std::move(batch));
}

BERTH_OUT_OF_LINE block_run::block_run(layer_source source, const configured_family& family,
                                       i64 first, i64 end, bool recompute)
    : place(&source.place()), first_block(first), recomputes(recompute) {
  for (i64 index = first; index < end; ++index) blocks.push_back(family.make_block(source, index));
  parameters = std::move(source.parameters);
  cost = source.cost;
  const standing_in scope(source.place());
  const auto table = [](const rope_settings& settings) {
    return rope_table{from_vector<float, stand_in>(settings.frequencies), settings.scale,
                      settings.sections};
  };
  rope = table(family.config().rope);
  if (const auto& own = family.config().window_rope) window_rope = table(*own);
}

BERTH_OUT_OF_LINE sequence_context<stand_in> block_run::context_for(const any_tokens& batch) const {
  const auto table = [&](const rope_table& from) {
    if (!from.frequencies.has_value()) return tensor<float, stand_in>{};
    auto made = batch.images.empty() || from.sections.empty()
                    ? rotary_table(batch.positions, from.frequencies)
                    : rotary_table(three_axis_positions(batch), from.frequencies, from.sections);
    const array& values = access::of(made).value;
    if (from.scale != 1) map_into(values, formula::multiply, values, from.scale);
    return made;
  };
  return {table(rope), batch.dropout_keys, batch.lengths, table(window_rope), {}, batch.loss_scale};
}

/// A block as `recomputed` calls it: once for its result, and then for its graph alone.
class repeated_block {
 public:
  repeated_block(std::shared_ptr<const block_function> block, sequence_context<stand_in> context)
      : block_(std::move(block)), context_(std::move(context)) {}

  variable operator()(const variable& x) const {
    const standing_in scope(x.value.place());
    if (*final_layer_) {
      const last_product skipping(*final_layer_);
      if (variable graph = (*block_)(x, context_); skipping.harmless_to(graph)) return graph;
    }
    const last_product watch;
    variable y = (*block_)(x, context_);
    *final_layer_ = watch.maker_of(y);
    return y;
  }

 private:
  std::shared_ptr<const block_function> block_;
  sequence_context<stand_in> context_;
  /// What the first call has found, shared among copies.
  std::shared_ptr<std::optional<int>> final_layer_ = std::make_shared<std::optional<int>>();
};

BERTH_OUT_OF_LINE variable block_run::operator()(variable x,
                                                 const sequence_context<stand_in>& context) const {
  const standing_in scope(x.value.place());
  for (const block_function& block : blocks) {
    x = recomputes ? recomputed(repeated_block({shared_from_this(), &block}, context), x)
                   : block(x, context);
  }
  return x;
}

inline std::vector<i64> checked_split(std::vector<i64> counts, i64 blocks, i64 devices) {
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
  const auto load_end = [&](layer_source& source, const char* name, bool trained) {
    const weight_data values = ends.read(source.place(), type, name);
    return trained ? source.trained(name, values) : values;
  };
  auto core = std::make_shared<decoder_core>();
  core->family = access::of(weights);
  core->tied = ends.tied;
  core->adapts_ends_ = resolved.lora && (ends.trains_embedding || ends.trains_head);

  if (config.images) {
    core->tower.emplace(source_on(places.front()), *core->family, options.recompute);
    core->parameters = core->tower->parameters;
  }
  layer_source start = source_on(places.front());
  core->table_ = load_end(start, embedding_name, ends.trains_embedding).plain;
  append(core->parameters, start.parameters);
  i64 first = 0;
  for (std::size_t i = 0; i < places.size(); first += counts[i++]) {
    core->runs.push_back(std::make_shared<block_run>(source_on(places[i]), *core->family, first,
                                                     first + counts[i], options.recompute));
    append(core->parameters, core->runs.back()->parameters);
  }
  layer_source end = source_on(core->tied ? places.front() : places.back());
  core->norm_ = {end.tensor(final_norm_name, {{config.hidden}}).plain, config.norm_epsilon,
                 config.norm_offset};
  core->head =
      core->tied ? weight_data{core->table_, nullptr} : load_end(end, head_name, ends.trains_head);
  append(core->parameters, end.parameters);
  return core;
}

BERTH_OUT_OF_LINE variable decoder_core::embed(const array& ids) const {
  const decoder_config& config = family->config();
  variable rows = embed_variable(table_, ids, config.padding_id.value_or(-1));
  if (config.embedding_scale == 1) return rows;
  float scale = config.embedding_scale;  // transformers rounds it to the element type
  if (rows.value.type == dtype::bf16) scale = static_cast<float>(bf16(scale));
  if (rows.value.type == dtype::f16) scale = static_cast<float>(f16(scale));
  return record("scale", map(formula::multiply, rows.value, scale), {rows.origin},
                [scale](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, map(formula::multiply, gradient, scale));
                });
}

BERTH_OUT_OF_LINE variable decoder_core::embed(const any_tokens& batch) const {
  const array& ids = access::of(batch.ids).value;
  if (batch.images.empty()) {
    // If only the tower learns, the loss must still depend on something.
    const bool only_tower =
        tower && !parameters.empty() && tower->parameters.size() == parameters.size();
    return only_tower && recording() ? make_leaf(embed(ids).value) : embed(ids);
  }
  require(tower.has_value(), "decoder: the batch has images, but the model has no tower");
  const variable features = tower.value()(batch);
  return with_images(embed(ids), features, batch.images);
}

BERTH_OUT_OF_LINE variable decoder_core::final_norm(const variable& x) const {
  require(adapters_on() || !adapts_ends_,
          "without_adapters: modules_to_save has replaced the embedding or the head, so the base "
          "model is gone; load it as a second decoder");
  return rms_norm_variable(x, norm_);
}

/// `x` is absent in a pipeline's first stage.
using decoder_step = std::function<variable(const variable& x, const any_tokens& batch)>;

inline stage_list with_step(const stage_list& earlier, const stage_site& site, double cost,
                            decoder_step step) {
  const auto call = [](const void* own, const stage_result& input, const void* batch) {
    return stage_result((*static_cast<const decoder_step*>(own))(
        input.tensors.empty() ? variable{} : input.tensors[0],
        *static_cast<const any_tokens*>(batch)));
  };
  return {earlier,
          {.place = site.place,
           .cost = cost,
           .stage = erase_value(std::move(step)),
           .fetch = site.fetch,
           .call = call}};
}

BERTH_OUT_OF_LINE stage_list decoder_core::with_embedding(const stage_list& earlier,
                                                          std::span<const stage_site> sites) const {
  return with_step(earlier, sites.front(), tower ? tower->cost : 0,
                   [core = shared_from_this()](const variable&, const any_tokens& batch) {
                     return core->embed(batch);
                   });
}

BERTH_OUT_OF_LINE stage_list decoder_core::with_blocks(const stage_list& earlier,
                                                       std::span<const stage_site> sites) const {
  stage_list list = earlier;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    device* next = &sites[i + 1 < runs.size() ? i + 1 : (tied ? 0 : i)].place();
    list = with_step(list, sites[i], runs[i]->cost,
                     [run = runs[i], next](const variable& x, const any_tokens& batch) {
                       return transferred(*next, (*run)(x, run->context_for(batch)));
                     });
  }
  return list;
}

BERTH_OUT_OF_LINE stage_list decoder_core::with_next_token_loss(
    const stage_list& earlier, std::span<const stage_site> sites) const {
  const auto step = [core = shared_from_this(), home = &sites.front().place()](
                        const variable& x, const any_tokens& batch) {
    auto options = capped(options_for(batch), core->family->config().logit_softcap);
    options.accumulate_into_grad = in_last_stage();  // the pipeline then starts from this very loss
    return transferred(
        *home, fused_loss(core->final_norm(x), head_from(core->head, x.value.type),
                          access::of(batch.targets).value, {"linear_cross_entropy", options}));
  };
  return with_step(earlier, tied ? sites.front() : sites.back(), head_cost(), step);
}

}  // namespace berth::detail
