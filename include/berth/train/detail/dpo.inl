// DPO's task.
#pragma once

#include <berth/ops/index.hpp>
#include <berth/ops/layout.hpp>
#include <berth/train/detail/job_state.hpp>
#include <berth/train/detail/log_prob_passes.hpp>
#include <berth/train/dpo.hpp>

namespace berth {
namespace detail {

class preference_task final : public basic_task {
 public:
  preference_task(training_job job, const decoder_handle& model, float beta)
      : basic_task(model.home(), {.examples = "pairs"}),
        job_(std::move(job)),
        passes_(model),
        beta_(beta) {}

  void next_batch(task_batch& batch) override {
    passes_.load(batch, [](const batch_rows&, std::size_t i) { return static_cast<float>(i); });
    job_.with_reference([&] { passes_.score(); });
    margins_.assign(batch.micro_batches.size(), {});
  }

  array erased_loss(const task_batch& batch, const array& loss_scale,
                    const pipeline_options& options) override {
    const auto loss = [&](const any_floats& log_probs, const scored_batch& part) {
      const auto sums = index_add(zeros<float, erased_device>({part.lengths.size()}), 0,
                                  cast<std::int32_t>(part.per_token), log_probs - part.reference);
      const auto answers = split(reshape(sums, {-1, 2}), 1, 2);
      const any_floats margins = beta_ * (answers[0] - answers[1]);
      margins_[part.position] = access::of(margins).value;
      return sum(logsumexp(pad(-margins, 1, 1, 0), 1));  // -log(sigmoid(margin)), without overflow
    };
    return passes_.run(batch, loss_scale, options, loss);
  }

  metric_list evaluate(const task_batch& batch) override {
    const metric loss = loss_metric(batch, erased_loss(batch, {}, {}));
    metric_list all = metrics();
    all.insert(all.begin(), loss);
    return all;
  }

  metric_list metrics() override {
    metric margin{"margin", 0, 0}, accuracy{"accuracy", 0, 0};
    for (const array& part : margins_) {
      std::vector<float> values(static_cast<std::size_t>(part.elements()));
      download(values.data(), part);
      for (const float each : values) {
        margin.sum += each;
        accuracy.sum += each > 0 ? 1 : 0;
        accuracy.count = ++margin.count;
      }
    }
    return {margin, accuracy};
  }

 private:
  training_job job_;
  log_prob_passes passes_;
  float beta_;
  std::vector<array> margins_;  ///< [pairs, 1] for each micro-batch
};

}  // namespace detail

BERTH_OUT_OF_LINE training_options for_dpo(training_options options) {
  options.batch.rows_an_example = 2;
  options.mean = mean_over::examples;
  options.keep_reference = true;
  options.dropout = false;
  return options;
}

BERTH_OUT_OF_LINE void require_pairs(const token_dataset& data) {
  using detail::fail;
  for (std::size_t i = 0; i < data.size(); ++i) {
    nlohmann::json extras = data.extras(i);
    if (!extras["images"].empty() || !data[i].images.empty())
      fail<file_error>(data.origin(i), ": the pair has images, but DPO takes only text");
    if (extras["chosen"] != (i % 2 == 0) || !data[i].document_starts.empty() ||
        data.name(i, "pair") != data.name(i - i % 2, "pair"))
      fail<file_error>(data.origin(i), ": a pair is one chosen sequence, then its rejected one");
  }
}

BERTH_OUT_OF_LINE std::unique_ptr<basic_task> dpo_task(const training_job& job,
                                                       const decoder_handle& model, float beta) {
  const training_options& options = detail::access::of(job).options;
  detail::require(options.batch.rows_an_example == 2 && options.mean == mean_over::examples &&
                      options.keep_reference,
                  "dpo_task: the job's options must come from for_dpo");
  detail::require(beta > 0, "dpo_task: beta is ", beta, ", but must be above 0");
  return std::make_unique<detail::preference_task>(job, model, beta);
}

}  // namespace berth
