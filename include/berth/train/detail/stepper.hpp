// The training step with its device and its batches erased.
#pragma once

#include <berth/optim/training_state.hpp>
#include <berth/parallel/gradient_reducer.hpp>
#include <berth/parallel/pipeline.hpp>
#include <berth/tensor/detail/erased_device.hpp>
#include <berth/train/step_options.hpp>

namespace berth::detail {

class stepper {
 public:
  /// Runs this rank's passes, and returns the sum of its losses. The scale may be absent.
  using passes = std::function<array(const array& scale, const pipeline_options& options)>;

  /// `home` has the losses. With `shard`, each of several ranks keeps only its share of the state.
  stepper(device& home, const parameter_list& parameters, const step_options& options,
          bool shard = false);

  /// The `idle` parameters have had no use on any rank, and are not stepped. Summing over ranks
  /// alone would give them zeros, and so a step that a single rank does not take.
  step_result take(const passes& run, trace* record = nullptr, const parameter_list& idle = {}) {
    return step(run, record, true, idle);
  }

  /// What the next step would measure. Only the gradients change.
  step_result rehearse(const passes& run) { return step(run, nullptr, false, {}); }

  adamw& optimizer() { return optimizer_; }

  const parameter_list& parameters() const { return parameters_; }
  bool is_sharded() const { return sharded_; }
  void zero_grad();

  float loss_scale() const;

  /// Whether the weights and the optimizer's state are. Waits. If that is sharded, all ranks call
  /// this.
  bool all_finite() const;

  /// Calls `work`, in which the first rank may `save`. If the state is sharded, all ranks call
  /// this, and the others send their shares, a tensor at a time.
  void saving(const std::function<void()>& work) const;

  void save(const std::filesystem::path& file, const training_state::notes_type& notes) const;
  void restore(const training_state& state);

 private:
  step_result step(const passes& run, trace* record, bool update, const parameter_list& idle);

  /// The first rank's number for an entry of the state, or -1 for no more.
  i64 wanted(i64 entry) const;

  device* home_;
  step_options options_;
  rank_group ranks_;
  parameter_list parameters_;
  bool sharded_;
  gradient_reducer reducer_;
  adamw optimizer_;
  loss_scaler<erased_device> scaler_;
};

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/train/detail/stepper.inl>
#endif
