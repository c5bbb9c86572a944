// A task is what a `training_job` trains on: its batches, its loss, its evaluation and its metrics.
#pragma once

#include <berth/models/decoder.hpp>
#include <berth/tensor/host.hpp>
#include <berth/train/batches.hpp>

namespace berth {

/// One rank's part of a mean. The job adds `sum` and `count` over the ranks, and over the batches
/// of an evaluation. So every rank must give the same names in the same order.
struct metric {
  std::string name;
  double sum = 0, count = 1;
  double if_empty = NAN;  ///< the mean where `count` is 0
  bool integer = false;   ///< the log rounds it
  std::string label{};    ///< if there is one, the progress line shows the mean after it

  double mean() const { return count == 0 ? if_empty : sum / count; }
};

using metric_list = std::vector<metric>;

/// How far a run has come, before the step or the evaluation at hand.
struct run_position {
  std::int64_t steps_done = 0, total_steps = 0;
  double epoch = 0;
};

/// A training or evaluation batch. The job fills it in, and `next_batch` may change it.
struct task_batch {
  const token_dataset* data = nullptr;  ///< the training data or the evaluation data
  bool training = true;
  run_position position{};
  batch_rows rows{};                        ///< the global batch, the same on every rank
  std::vector<batch_rows> micro_batches{};  ///< this rank's, of which there may be none
  /// The loss's divisor: the global batch's tokens or examples in training, and 1 in an evaluation.
  std::int64_t divisor = 1;
  std::int64_t own_items = 0;  ///< this rank's tokens or examples

  // Token counts over all ranks.
  std::int64_t tokens = 0;          ///< for the speed
  std::int64_t counted = 0;         ///< those with a label
  std::int64_t trained_tokens = 0;  ///< those in the training passes

  parameter_list
      unused{};  ///< parameters that no rank uses for this batch, and that stay as they are

  /// The micro-batches on `D`, with `n_items` and `loss_scale` set. Does not wait.
  template <Device D>
  std::vector<token_batch<D>> pack(const tensor<float, D>& loss_scale = {}) const {
    const auto n_items = full<std::int64_t, D>({}, divisor);
    std::vector<token_batch<D>> packed;
    packed.reserve(micro_batches.size());
    for (const batch_rows& part : micro_batches) {
      token_batch<D>& each = packed.emplace_back(pack_rows<D>(part.rows, part.dropout_seeds));
      each.n_items = n_items;
      each.loss_scale = loss_scale;
    }
    return packed;
  }

  /// The metric "loss" of an evaluation, from the sum of this rank's losses.
  metric loss_metric(double sum) const { return {"loss", sum, static_cast<double>(own_items), 0}; }
};

struct task_traits {
  /// The metric that the progress line shows and `keep_best` compares.
  std::string measure = "loss";
  bool higher_is_better = false;
  bool evaluate_first = false;  ///< also evaluate before the first step
  std::string examples{};       ///< what a batch consists of, such as "pairs"
};

/// A task, whatever its device. Derive from `training_task`. Every rank makes the same calls in the
/// same order, so each member may run collectives.
class basic_task {
 public:
  basic_task(const basic_task&) = delete;
  basic_task& operator=(const basic_task&) = delete;
  virtual ~basic_task() = default;

  const task_traits& traits() const { return traits_; }

  /// Prepares a batch for `loss` or `evaluate`, as by sampling or by running a reference model. No
  /// parameter has a gradient at this point.
  virtual void next_batch(task_batch& /*batch*/) {}

  /// Announces the batch after the current one, so that loading it can overlap the current one.
  virtual void prefetch(const task_batch& /*batch*/) {}

  /// Forward passes on an evaluation batch. The metrics must include `traits().measure`.
  virtual metric_list evaluate(const task_batch& batch) = 0;

  /// The metrics of the step that has just finished, for the log. It may wait for the devices.
  virtual metric_list metrics() { return {}; }

  // For the job: the device of the loss, and `training_task::loss` with that device erased.
  detail::device& home() const { return *home_; }
  virtual detail::array erased_loss(const task_batch& batch, const detail::array& loss_scale,
                                    const pipeline_options& options) = 0;

 protected:
  basic_task(detail::device& home, task_traits traits) : home_(&home), traits_(std::move(traits)) {}

 private:
  detail::device* home_;
  task_traits traits_;
};

/// A task whose loss is on `D`, the model's first device.
template <Device D>
class training_task : public basic_task {
 public:
  explicit training_task(task_traits traits = {})
      : basic_task(detail::device_for<D>(), std::move(traits)) {}

  /// Runs forward and backward, passing `options` to `pipeline::train`. Returns the sum of this
  /// rank's losses over `batch.divisor`. If `loss_scale` has a value, only the gradients are
  /// multiplied by it. It must not wait, and may be called again for the same batch.
  virtual tensor<float, D> loss(const task_batch& batch, const tensor<float, D>& loss_scale,
                                const pipeline_options& options) = 0;

 private:
  detail::array erased_loss(const task_batch& batch, const detail::array& loss_scale,
                            const pipeline_options& options) final {
    using detail::access;
    return access::of(loss(batch, access::make<float, D>(loss_scale), options)).value;
  }
};

/// Any `decoder`, with its element type and devices known only at run time. It shares the weights.
class decoder_handle {
 public:
  template <class Family, class T, class... D>
  decoder_handle(const decoder<Family, T, D...>& model)
      : core(detail::access::of(model)),
        type(dtype_of<T>),
        sites{{&detail::device_for<D>, &detail::fetch_tokens<detail::any_tokens, D>}...} {}

  const parameter_list& parameters() const { return core->parameters; }

  // For the library's tasks.
  detail::device& home() const { return sites.front().place(); }
  std::shared_ptr<const detail::decoder_core> core;
  dtype type;
  std::vector<detail::stage_site> sites;
};

/// Supervised fine-tuning: the cross-entropy of each next token.
BERTH_LAZY std::unique_ptr<basic_task> finetune_task(const decoder_handle& model);

namespace detail {

struct job_state;

/// The task of a user's objective. `prepare` fills in the members of `Batch` other than its tokens.
template <class Batch, class D, class Prepare>
class objective_task final : public training_task<D> {
 public:
  objective_task(pipeline<Batch, tensor<float, D>> model, Prepare prepare)
      : model_(std::move(model)), prepare_(std::move(prepare)) {}

  tensor<float, D> loss(const task_batch& batch, const tensor<float, D>& loss_scale,
                        const pipeline_options& options) override {
    return model_.train(prepared(batch, loss_scale), options);
  }

  metric_list evaluate(const task_batch& batch) override {
    auto sum = zeros<float, D>({});
    for (const auto& each : model_.forward(prepared(batch, {}))) sum += each;
    return {batch.loss_metric(to_scalar(sum))};
  }

 private:
  std::vector<Batch> prepared(const task_batch& batch, const tensor<float, D>& loss_scale) {
    std::vector<Batch> all;
    for (const batch_rows& part : batch.micro_batches)
      tokens_in(all.emplace_back()) = pack_rows<D>(part.rows, part.dropout_seeds);
    prepare_(all, batch.micro_batches);
    const auto divisor = full<i64, D>({}, batch.divisor);
    for (Batch& each : all) {
      tokens_in(each).n_items = divisor;
      tokens_in(each).loss_scale = loss_scale;
    }
    return all;
  }

  pipeline<Batch, tensor<float, D>> model_;
  Prepare prepare_;
};

/// Wraps `task` in what the model needs under any objective: prefetched images for a vision tower,
/// and the load-balancing loss of its MoE layers, with the weight `router_loss`.
BERTH_LAZY std::unique_ptr<basic_task> with_model_needs(basic_task& task,
                                                        const parameter_list& parameters,
                                                        i64 expert_layers, double router_loss);

/// The addresses of these micro-batches' tokens, for `stage_list::run`.
template <class Batch>
std::vector<const void*> addresses_of(const std::vector<Batch>& batches) {
  std::vector<const void*> all;
  all.reserve(batches.size());
  for (const any_tokens& each : batches) all.push_back(&each);
  return all;
}

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/task.inl>
#endif
