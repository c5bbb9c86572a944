// One optimizer step, over all devices and ranks.
#pragma once

#include <berth/models/token_batch.hpp>
#include <berth/optim/training_state.hpp>
#include <berth/parallel/gradient_reducer.hpp>
#include <berth/parallel/pipeline.hpp>
#include <berth/tensor/autograd.hpp>

namespace berth {

struct step_options {
  adamw_options optimizer{};
  float clip = 1;           ///< the largest norm of the gradients, or 0 for no clipping
  bool scale_loss = false;  ///< dynamic loss scaling, which f16 gradients need
};

/// The result of a training step. It is the same on every rank.
struct step_result {
  double loss = 0;           ///< summed over micro-batches and ranks
  double gradient_norm = 0;  ///< before clipping
  /// Whether both are finite. If not, the weights and the optimizer are unchanged.
  bool finite = false;
  /// Only the scaled gradients were not finite, and the loss scale has been lowered.
  bool overflowed = false;
};

namespace detail {

struct any_optimizer {
  virtual ~any_optimizer() = default;
  virtual optimizer& state() = 0;
  virtual void set_learning_rate(double rate) = 0;
  virtual void step(const tensor<bool, erased_device>& condition) = 0;
};

template <class Optimizer>
struct erased_optimizer final : any_optimizer {
  explicit erased_optimizer(Optimizer given) : own(std::move(given)) {}
  optimizer& state() override { return own; }
  void set_learning_rate(double rate) override { own.set_learning_rate(rate); }
  void step(const tensor<bool, erased_device>& condition) override { own.step(condition); }

  Optimizer own;
};

}  // namespace detail

/// Makes an optimizer once its parameters are known. `optimizer_of` returns one.
struct optimizer_factory {
  double learning_rate = 0;
  std::function<std::unique_ptr<detail::any_optimizer>(const parameter_list&)> make{};
};

/// Any of berth's optimizers with its options: `optimizer_of<sgd>(sgd_options{.momentum = 0.9})`.
template <class Optimizer, class Options>
optimizer_factory optimizer_of(const Options& options) {
  return {options.learning_rate, [options](const parameter_list& parameters) {
            return std::make_unique<detail::erased_optimizer<Optimizer>>(
                Optimizer(parameters, options));
          }};
}

namespace detail {

/// `training_step` with its device, batches and optimizer erased.
class stepper {
 public:
  /// Runs this rank's forward and backward passes, and returns the sum of its losses. `scale` is
  /// empty without loss scaling.
  using passes = std::function<array(const array& scale, const pipeline_options& options)>;

  /// The losses are on `home`. `shard` turns on ZeRO-1, as parameters that are shards do.
  BERTH_LAZY stepper(device& home, const parameter_list& parameters, const step_options& options,
                     const optimizer_factory& optimizer, bool shard = false);

  /// No rank has used the `unused` parameters, so they are not updated. The all-reduce alone would
  /// give them zero gradients, and so an update that a single rank would not make.
  step_result take(const passes& run, trace* record = nullptr, const parameter_list& unused = {}) {
    return step(run, record, true, unused);
  }

  /// A step without the update. Only the gradients change.
  step_result dry_run(const passes& run) { return step(run, nullptr, false, {}); }

  any_optimizer& optimizer() { return *optimizer_; }
  const parameter_list& parameters() const { return parameters_; }
  bool is_sharded() const { return sharded_; }
  BERTH_LAZY void zero_grad();
  BERTH_LAZY float loss_scale() const;

  /// Checks the weights and the optimizer's state. Waits. Collective under ZeRO-1.
  BERTH_LAZY bool all_finite() const;

  /// Calls `work`, in which rank 0 may `save`. Collective under ZeRO-1, where the other ranks send
  /// their shards one tensor at a time.
  BERTH_LAZY void saving(const std::function<void()>& work) const;

  BERTH_LAZY void save(const std::filesystem::path& file,
                       const training_state::notes_type& metadata) const;
  BERTH_LAZY void restore(const training_state& state);

  std::vector<state_entry> more_shards;  ///< that a checkpoint has, besides the optimizer's state

 private:
  BERTH_LAZY step_result step(const passes& run, trace* record, bool update,
                              const parameter_list& unused);

  /// Broadcasts the index of the state entry that rank 0 gathers next, or -1 at the end.
  BERTH_LAZY i64 wanted(i64 entry) const;

  device* home_;
  step_options options_;
  rank_group ranks_;
  parameter_list parameters_;
  bool sharded_;
  gradient_reducer reducer_;
  std::unique_ptr<any_optimizer> optimizer_;
  loss_scaler<erased_device> scaler_;
};

/// `loss`, but with its gradient multiplied by `scale`, if that has a value.
template <class D>
tensor<float, D> with_gradient_scale(const tensor<float, D>& loss, const tensor<float, D>& scale) {
  return scale.has_value() ? detach(loss) + (loss - detach(loss)) * scale : loss;
}

}  // namespace detail

/// Runs a pipeline forward and backward with gradient accumulation over its micro-batches,
/// all-reduces and clips the gradients, and takes an AdamW step. The pipeline's loss is on `D`.
/// Every rank makes one, and calls it equally often.
template <Device D>
class training_step {
 public:
  explicit training_step(const parameter_list& parameters, const step_options& options = {})
      : erased_(detail::device_for<D>(), parameters, options,
                optimizer_of<adamw>(options.optimizer)) {}

  /// Takes a step on this rank's micro-batches, of which there may be none. Each is a
  /// `token_batch`, or has one as its member `tokens`. This sets their `loss_scale`, which the
  /// objective must apply to its gradient, as `next_token_loss` and `averaged` do. Waits once,
  /// after the whole step is queued. The clipped gradients stay until the next step.
  template <class Batch>
  step_result operator()(const pipeline<Batch, tensor<float, D>>& model,
                         std::vector<Batch> micro_batches) {
    return erased_.take([&](const detail::array& scale, const pipeline_options& options) {
      for (Batch& batch : micro_batches)
        detail::tokens_in(batch).loss_scale = detail::access::make<float, D>(scale);
      return detail::access::of(model.train(micro_batches, options)).value;
    });
  }

  template <class Batch, class Loss, class Batches,
            class Fix = detail::advice<Loss, tensor<float, D>>>
    requires(!std::same_as<Loss, tensor<float, D>>)
  void operator()(const pipeline<Batch, Loss>&, const Batches&) = delete;

  /// For its learning rate, and for a `training_state`.
  adamw& optimizer() { return static_cast<adamw&>(erased_.optimizer().state()); }

  /// 1 unless the loss is scaled. Waits.
  float loss_scale() const { return erased_.loss_scale(); }

  /// A step with finite gradients can still overflow a weight, so check before saving. Waits.
  bool weights_are_finite() const { return erased_.all_finite(); }

 private:
  detail::stepper erased_;
};

/// Makes an objective for a `training_step` out of one that returns the sum of a micro-batch's
/// losses. It divides by the batch's `n_items`, and multiplies only the gradient by its
/// `loss_scale`, where the batch has them.
template <class Objective>
class averaged {
 public:
  explicit averaged(Objective objective) : objective_(std::move(objective)) {}

  template <class T, class D, class Head, class Batch>
  tensor<float, D> operator()(const tensor<T, D>& hidden, const Head& head,
                              const Batch& batch) const {
    const auto& tokens = detail::tokens_in(batch);
    tensor<float, D> loss = objective_(hidden, head, batch);
    if (tokens.n_items.has_value()) loss = loss / maximum(tokens.n_items, 1);
    return detail::with_gradient_scale(loss, tokens.loss_scale);
  }

 private:
  Objective objective_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/step.inl>
#endif
