// One step of training, over all devices and ranks.
#pragma once

#include <berth/models/token_batch.hpp>
#include <berth/parallel/pipeline.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/train/detail/stepper.hpp>

namespace berth {

/// Runs a pipeline forward and backward, sums the gradients over the ranks, clips them, and takes a
/// step of AdamW. The pipeline's loss is on `D`. Every rank makes one, and calls it equally often.
template <Device D>
class training_step {
 public:
  explicit training_step(const parameter_list& parameters, const step_options& options = {})
      : erased_(detail::device_for<D>(), parameters, options) {}

  /// Takes a step on this rank's micro-batches, of which there may be none. Each is a
  /// `token_batch`, or has one as its member `tokens`. This sets their `loss_scale`, which the
  /// objective must apply to its gradient, as `next_token_loss` and `averaged` do. Waits once, when
  /// all is queued. The clipped gradients stay until the next step.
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
  adamw& optimizer() { return erased_.optimizer(); }

  /// 1 unless the loss is scaled. Waits.
  float loss_scale() const { return erased_.loss_scale(); }

  /// A step with finite gradients can still overflow a weight, so ask before a save. Waits.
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
    if (!tokens.loss_scale.has_value()) return loss;
    return detach(loss) + (loss - detach(loss)) * tokens.loss_scale;
  }

 private:
  Objective objective_;
};

}  // namespace berth
