// Loading a decoder, and its stages.
#pragma once

#include <berth/models/detail/decoder_core.hpp>
#include <berth/models/detail/model_ends.hpp>
#include <berth/models/objective.hpp>
#include <berth/nn/detail/final_gemm.hpp>
#include <berth/nn/embedding.hpp>
#include <berth/nn/recompute.hpp>
#include <berth/nn/rope.hpp>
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
  for (i64 index = first; index < end; ++index) {
    const double before = source.cost;
    blocks.push_back(family.make_block(source, index));
    block_costs.push_back(source.cost - before);
  }
  parameters = std::move(source.parameters);
  cost = source.cost;
  const erased_device_scope scope(source.place());
  const auto table = [](const rope_settings& settings) {
    return rope_table{from_vector<float, erased_device>(settings.frequencies), settings.scale,
                      settings.sections};
  };
  rope = table(family.config().rope);
  if (const auto& own = family.config().window_rope) window_rope = table(*own);
}

BERTH_OUT_OF_LINE sequence_context<erased_device> block_run::context_for(
    const any_tokens& batch) const {
  const auto table = [&](const rope_table& from) {
    if (!from.frequencies.has_value()) return tensor<float, erased_device>{};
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
  repeated_block(std::shared_ptr<const block_function> block,
                 sequence_context<erased_device> context)
      : block_(std::move(block)), context_(std::move(context)) {}

  variable operator()(const variable& x) const {
    const erased_device_scope scope(x.value.place());
    if (*final_layer_) {
      const final_gemm skipping(*final_layer_);
      if (variable graph = (*block_)(x, context_); skipping.harmless_to(graph)) return graph;
    }
    const final_gemm watch;
    variable y = (*block_)(x, context_);
    *final_layer_ = watch.maker_of(y);
    return y;
  }

 private:
  std::shared_ptr<const block_function> block_;
  sequence_context<erased_device> context_;
  /// What the first call has found, shared among copies.
  std::shared_ptr<std::optional<int>> final_layer_ = std::make_shared<std::optional<int>>();
};

BERTH_OUT_OF_LINE variable
block_run::operator()(variable x, const sequence_context<erased_device>& context) const {
  for (std::size_t i = 0; i < blocks.size(); ++i) x = block(i, x, context);
  return x;
}

BERTH_OUT_OF_LINE variable block_run::block(std::size_t index, const variable& x,
                                            const sequence_context<erased_device>& context) const {
  const erased_device_scope scope(x.value.place());
  const block_function& own = blocks[index];
  return recomputes ? recomputed(repeated_block({shared_from_this(), &own}, context), x)
                    : own(x, context);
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
  require(pass_context::current().adapters || !adapts_ends_,
          "without_adapters: modules_to_save has replaced the embedding or the head, so the base "
          "model is gone; load it as a second decoder");
  return rms_norm_variable(x, norm_);
}

/// `batch` is an `any_tokens` if the site fetches it.
using decoder_step = std::function<stage_result(const stage_result& input, const void* batch)>;

inline erased_stage stage_of(const stage_site& site, double cost, decoder_step step) {
  return {.place = site.place,
          .cost = cost,
          .stage = erase_value(std::move(step)),
          .fetch = site.fetch,
          .call = [](const void* own, const stage_result& input, const void* batch) {
            return (*static_cast<const decoder_step*>(own))(input, batch);
          }};
}

BERTH_OUT_OF_LINE stage_list decoder_core::with_embedding(const stage_list& earlier,
                                                          std::span<const stage_site> sites) const {
  const auto call = [](const void* core, const stage_result&, const void* batch) {
    return stage_result(
        static_cast<const decoder_core*>(core)->embed(*static_cast<const any_tokens*>(batch)));
  };
  erased_stage stage{sites[0].place, 0, shared_from_this(), sites[0].fetch, call};
  if (!tower) return {earlier, std::move(stage)};
  stage.costs_for = [](const void* core, const void* batch) {
    return static_cast<const decoder_core*>(core)->tower.value().costs_for(
        *static_cast<const any_tokens*>(batch));
  };
  stage.backward_pieces = 32;  // about a block of the tower each
  return {earlier, std::move(stage)};
}

/// Each block is a step of its own, so that the host can turn to another device between two. The
/// blocks' context passes from step to step beside the hidden states.
inline void append_blocks(stage_list& list, const std::shared_ptr<const block_run>& run,
                          const stage_site& site, device& next) {
  list.stages.push_back(stage_of(site, 0, [run](const stage_result& input, const void* batch) {
    stage_result result(input.tensors[0]);
    result.whole = erase_value(run->context_for(*static_cast<const any_tokens*>(batch)));
    return result;
  }));
  const stage_site without_batch{site.place, nullptr};
  for (std::size_t i = 0; i < run->blocks.size(); ++i) {
    const auto step = [run, i](const stage_result& input, const void*) {
      const auto* context = static_cast<const sequence_context<erased_device>*>(input.whole.get());
      stage_result result(run->block(i, input.tensors[0], *context));
      result.whole = input.whole;
      return result;
    };
    list.stages.push_back(stage_of(without_batch, run->block_costs[i], step));
  }
  list.stages.push_back(stage_of(without_batch, 0, [&next](const stage_result& input, const void*) {
    return stage_result(transferred(next, input.tensors[0]));
  }));
}

BERTH_OUT_OF_LINE stage_list decoder_core::with_blocks(const stage_list& earlier,
                                                       std::span<const stage_site> sites) const {
  stage_list list = earlier;
  for (std::size_t i = 0; i < runs.size(); ++i)
    append_blocks(list, runs[i], sites[i],
                  sites[i + 1 < runs.size() ? i + 1 : (tied ? 0 : i)].place());
  return list;
}

BERTH_OUT_OF_LINE stage_list decoder_core::with_next_token_loss(
    const stage_list& earlier, std::span<const stage_site> sites) const {
  const auto step = [core = shared_from_this(), home = &sites.front().place()](
                        const stage_result& input, const void* tokens) {
    const variable& x = input.tensors[0];
    const any_tokens& batch = *static_cast<const any_tokens*>(tokens);
    auto options = options_for(batch);
    options.accumulate_into_grad =
        pass_context::current().last_stage;  // the pipeline then starts from this very loss
    const auto loss =
        with_typed_head(core->final_norm(x), core->head, core->family->config().logit_softcap,
                        [&](const auto& hidden, const auto& matrix) {
                          return linear_cross_entropy(hidden, matrix, batch.targets, options);
                        });
    return stage_result(transferred(*home, access::of(loss)));
  };
  return {earlier, stage_of(tied ? sites.front() : sites.back(), head_cost(), step)};
}

}  // namespace berth::detail
