// Forward and backward passes for losses that depend only on the labels' log-probabilities.
#pragma once

#include <berth/models/objective.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/train/step.hpp>
#include <berth/train/task.hpp>

namespace berth::detail {

using any_floats = tensor<float, erased_device>;

/// A micro-batch. The pipeline moves its tokens; the other members are on the head's device.
struct scored_batch : any_tokens {
  tensor<std::int32_t, erased_device> head_targets{};
  any_floats reference{};        ///< each token's log-probability under the reference policy
  any_floats per_token{};        ///< a value of the token's sequence, such as its advantage
  mutable any_floats entropy{};  ///< of each token that counts, and 0 for the others
  std::size_t position = 0;      ///< among this rank's micro-batches
};

class log_prob_passes {
 public:
  using loss_function = std::function<any_floats(const any_floats& log_probs, const scored_batch&)>;

  /// `temperature` divides the logits.
  explicit log_prob_passes(const decoder_handle& model, float temperature = 1)
      : model_(model.core),
        home_(model.home()),
        head_site_(model_->tied ? model.sites.front() : model.sites.back()),
        blocks_(model_->with_blocks(model_->with_embedding({}, model.sites), model.sites)),
        temperature_(temperature) {}

  /// Uploads the batch. `value_of(part, i)` gives `per_token` for sequence `i` of a micro-batch.
  /// With `keep_reference`, the batch is the previous one again, and keeps its `reference`.
  void load(const task_batch& batch,
            const std::function<float(const batch_rows&, std::size_t)>& value_of,
            bool keep_reference = false) {
    const std::vector<scored_batch> previous = std::exchange(batches_, {});
    device& head = head_site_.place();
    for (const batch_rows& part : batch.micro_batches) {
      const erased_device_scope scope(home_);
      scored_batch packed{pack_rows<erased_device>(part.rows, part.dropout_seeds)};
      access::raw(packed.head_targets) = transferred(head, access::of(packed.targets));
      packed.targets = {};
      std::vector<float> values;
      for (std::size_t i = 0; i < part.rows.size(); ++i)
        values.insert(values.end(), part.rows[i].ids.size(), value_of(part, i));
      access::raw(packed.per_token) = upload(head, dtype::f32, {values.size()}, values.data());
      packed.position = batches_.size();
      if (keep_reference) packed.reference = previous[packed.position].reference;
      batches_.push_back(std::move(packed));
    }
  }

  void unload() { batches_.clear(); }

  /// Sets each micro-batch's `reference` from the model as it is now, without dropout.
  void score() {
    std::vector<scored_batch> plain = batches_;
    for (scored_batch& each : plain) each.dropout_keys = {};
    const auto scores = ending_in(false, [](const any_floats& own, const scored_batch&) {
                          return access::of(own);
                        }).run(addresses_of(plain), {}, false);
    for (std::size_t i = 0; i < batches_.size(); ++i)
      access::raw(batches_[i].reference) = scores[i].tensors[0].value;
  }

  /// Makes `run` also compute the entropy of each token that counts.
  void keep_entropy() { keeps_entropy_ = true; }

  /// The mean of those in the latest `run`. Waits.
  metric entropy() const {
    metric mean{.name = "entropy", .count = 0};
    for (const scored_batch& each : batches_) {
      const erased_device_scope scope(head_site_.place());
      mean.sum += to_scalar(sum(each.entropy));
      mean.count += static_cast<double>(each.counted);
    }
    return mean;
  }

  /// The sum of `loss` over the micro-batches, divided by `batch.divisor`, on the first device.
  /// For a training batch it also runs backward.
  array run(const task_batch& batch, const array& loss_scale, const pipeline_options& options,
            const loss_function& loss) const {
    const auto scale =
        access::make<float, erased_device>(transferred(head_site_.place(), loss_scale));
    const auto divisor = static_cast<float>(larger<i64>(batch.divisor, 1));
    const stage_list stages = ending_in(keeps_entropy_, [&](const any_floats& own,
                                                            const scored_batch& part) {
      return transferred(home_, access::of(with_gradient_scale(loss(own, part) / divisor, scale)));
    });
    return total_of(home_, stages.run(addresses_of(batches_), options, batch.training));
  }

 private:
  using last_step = std::function<variable(const any_floats& log_probs, const scored_batch&)>;

  static const scored_batch& scored(const void* tokens) {
    return static_cast<const scored_batch&>(*static_cast<const any_tokens*>(tokens));
  }

  stage_list ending_in(bool with_entropy, last_step step) const {
    const auto operands = [this](const void* batch) {
      return std::pair(scored(batch).head_targets,
                       loss_options<erased_device>{.logit_scale = 1 / temperature_,
                                                   .counted_rows = scored(batch).counted});
    };
    const auto finish = [last = std::move(step)](const variable& log_probs, const void* batch) {
      const erased_device_scope scope(log_probs.value.place());
      return last(access::make<float, erased_device>(log_probs), scored(batch));
    };
    const auto adjust = [with_entropy](loss_settings& settings, std::size_t, const void* batch) {
      // Every shard computes the same entropy. The last one's, on the head's device, stays.
      if (with_entropy) settings.entropy = &access::raw(scored(batch).entropy);
      settings.only_counted_entropy = true;
    };
    return model_->with_head(blocks_, {head_site_.place, nullptr},
                             {true, operands, finish, adjust});
  }

  std::shared_ptr<const decoder_core> model_;
  device& home_;
  stage_site head_site_;
  stage_list blocks_;
  float temperature_;
  bool keeps_entropy_ = false;
  std::vector<scored_batch> batches_;
};

/// The metric "loss" of an evaluation batch, from this rank's sum on a device. Waits.
inline metric loss_metric(const task_batch& batch, const array& sum) {
  float value = 0;
  download(&value, sum);
  return batch.loss_metric(value);
}

}  // namespace berth::detail
