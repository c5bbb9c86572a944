// The passes in which a policy learns from its own completions.
#pragma once

#include <berth/models/objective.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/train/detail/reference_policy.hpp>
#include <berth/train/detail/rollout.hpp>
#include <berth/train/grpo_loss.hpp>
#include <berth/train/grpo_options.hpp>

namespace berth::detail {

/// A prompt and its completion as a row to learn from.
struct judged_row {
  std::vector<std::int32_t> ids, labels;
  float advantage = 0;
  std::optional<u64> dropout_seed{};  ///< of all rows or of none
};

class policy_passes {
 public:
  policy_passes(std::shared_ptr<const decoder_core> model, std::span<const stage_site> sites,
                const grpo_options& options)
      : model_(std::move(model)),
        home_(&sites.front().place()),
        head_site_(model_->tied ? sites.front() : sites.back()),
        blocks_(model_->with_blocks(model_->with_embedding({}, sites), sites)),
        temperature_(options.generation.sampling.temperature),
        beta_(options.beta) {}

  /// Trains on the rows in so many parts, and returns the sum of the losses over `divisor`.
  /// The `reference` may be absent if beta is 0.
  array operator()(std::span<const judged_row> rows, std::size_t parts, i64 divisor,
                   const array& loss_scale, const pipeline_options& options,
                   const std::optional<reference_policy>& reference) const {
    parts = std::min(parts, rows.size());
    std::vector<rollout> rollouts;
    for (std::size_t part = 0, first = 0; part < parts; ++part) {
      const std::size_t end = rows.size() * (part + 1) / parts;
      rollouts.push_back(packed(rows.subspan(first, end - first)));
      first = end;
    }
    std::vector<const void*> batches;
    batches.reserve(parts);
    for (const rollout& each : rollouts) batches.push_back(&each);

    if (reference && beta_ != 0) reference->during([&] { score(rollouts, batches); });
    const auto scale =
        access::make<float, erased_device>(transferred(head_site_.place(), loss_scale));
    const auto loss = [&](const variable& x, const rollout& batch) {
      // The policy that has sampled the tokens is this very one, so no ratio is ever clipped.
      const auto own = log_probs(x, batch);
      auto mean =
          sum(grpo_loss(own, detach(own), batch.reference, batch.advantages, {.beta = beta_})) /
          static_cast<float>(divisor);
      if (scale.has_value()) mean = detach(mean) + (mean - detach(mean)) * scale;
      return transferred(*home_, access::of(mean));
    };
    return total_of(*home_, ending_in(loss).run(batches, options, true));
  }

 private:
  using last_step = std::function<variable(const variable& x, const rollout& batch)>;

  /// Sets each rollout's `reference`, without dropout.
  void score(std::vector<rollout>& rollouts, const std::vector<const void*>& batches) const {
    std::vector<decltype(any_tokens::dropout_keys)> keys;
    keys.reserve(rollouts.size());
    for (rollout& each : rollouts) keys.push_back(std::exchange(each.tokens.dropout_keys, {}));
    const auto scores = ending_in([this](const variable& x, const rollout& batch) {
                          return access::of(log_probs(x, batch));
                        }).run(batches, {}, false);
    for (std::size_t i = 0; i < rollouts.size(); ++i) {
      access::raw(rollouts[i].reference) = scores[i].tensors[0].value;
      rollouts[i].tokens.dropout_keys = keys[i];
    }
  }

  rollout packed(std::span<const judged_row> rows) const {
    std::vector<token_row> views;
    std::vector<float> advantages;
    std::vector<u64> seeds;
    for (const judged_row& row : rows) {
      if (row.dropout_seed) seeds.push_back(*row.dropout_seed);
      views.push_back({row.ids, row.labels});
      for (const std::int32_t label : std::span(row.labels).subspan(1))
        advantages.push_back(label == ignored_label ? 0 : row.advantage);
      advantages.push_back(0);
    }
    const packed_rows host(views, seeds);
    const shape tokens{host.ids.size()};
    device& head = head_site_.place();
    rollout out{};
    access::raw(out.tokens.ids) = upload(*home_, dtype::i32, tokens, host.ids.data());
    access::raw(out.tokens.positions) = upload(*home_, dtype::i32, tokens, host.positions.data());
    if (!seeds.empty())
      access::raw(out.tokens.dropout_keys) = upload(*home_, dtype::i64, tokens, host.keys.data());
    out.tokens.lengths = host.lengths;
    out.tokens.counted = host.counted;
    out.targets = upload(head, dtype::i32, tokens, host.targets.data());
    access::raw(out.advantages) = upload(head, dtype::f32, tokens, advantages.data());
    return out;
  }

  /// At the temperature at which the tokens were drawn.
  tensor<float, erased_device> log_probs(const variable& x, const rollout& batch) const {
    const loss_options<erased_device> options{.logit_scale = 1 / temperature_,
                                              .counted_rows = batch.tokens.counted};
    return with_typed_head(
        model_->final_norm(x), model_->head, model_->family->config().logit_softcap,
        [&](const auto& hidden, const auto& head) {
          return token_log_probs(hidden, head,
                                 access::make<std::int32_t, erased_device>(batch.targets), options);
        });
  }

  stage_list ending_in(last_step step) const {
    const auto call = [](const void* own, const stage_result& input, const void* batch) {
      const variable& x = input.tensors[0];
      const erased_device_scope scope(x.value.place());
      return stage_result(
          (*static_cast<const last_step*>(own))(x, *static_cast<const rollout*>(batch)));
    };
    return {blocks_,
            {head_site_.place, model_->head_cost(), erase_value(std::move(step)), nullptr, call}};
  }

  std::shared_ptr<const decoder_core> model_;
  device* home_;
  stage_site head_site_;
  stage_list blocks_;
  float temperature_, beta_;
};

}  // namespace berth::detail
