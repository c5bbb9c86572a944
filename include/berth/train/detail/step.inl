// Queuing a training step, and saving its state.
#pragma once

#include <berth/ops/reduce.hpp>
#include <berth/optim/clip.hpp>
#include <berth/tensor/host.hpp>
#include <berth/train/detail/zero1.hpp>
#include <berth/train/step.hpp>

#include <cmath>

namespace berth::detail {

BERTH_OUT_OF_LINE stepper::stepper(device& home, const parameter_list& parameters,
                                   const step_options& options, const optimizer_factory& optimizer,
                                   bool shard)
    : home_(&home),
      options_(options),
      ranks_(ranks_of(home)),
      parameters_(parameters),
      sharded_((shard || std::ranges::any_of(parameters,
                                             [](const parameter& each) {
                                               return is_rank_shard(*access::of(each).origin);
                                             })) &&
               ranks_.size() > 1),
      reducer_(access::typed<gradient_reducer>(sharded_, parameters)),
      optimizer_(optimizer.make(sharded_ ? own_slices(parameters, ranks_) : parameters)),
      scaler_([&] {
        const erased_device_scope scope(home);
        return loss_scaler<erased_device>{};
      }()) {
  require(options.clip >= 0, "training_step: clip is ", options.clip,
          ", not a norm, or 0 for no clipping");
}

BERTH_OUT_OF_LINE void stepper::zero_grad() {
  for (const parameter& each : parameters_) forget_gradient(access::of(each));
  optimizer_->state().zero_grad();
}

BERTH_OUT_OF_LINE step_result stepper::step(const passes& run, trace* record, bool update,
                                            const parameter_list& unused) {
  zero_grad();
  const auto scale = options_.scale_loss ? scaler_.scale : tensor<float, erased_device>{};
  const array own_loss = run(access::raw(scale).value,
                             {.trace = record, .around_final_backward = [&](const auto& pass) {
                                reducer_.overlap(pass);
                              }});
  reducer_.finish();
  for (const parameter& each : unused) forget_gradient(access::of(each));
  const parameter_list& updated = optimizer_->state().parameters();
  if (sharded_) hand_over_gradients(parameters_, updated);

  const erased_device_scope scope(*home_);
  const auto loss = access::make<float, erased_device>(ranks_.run({}, own_loss));
  const auto norm = access::make<float, erased_device>(
      clip_gradients(*home_, updated, options_.clip > 0 ? options_.clip : INFINITY,
                     access::raw(scale).value, [&](const array& x) { return ranks_.run({}, x); }));
  if (update) {
    const auto finite = isfinite(norm + loss);
    optimizer_->step(finite);
    if (sharded_) {
      share_slices(parameters_);
      optimizer_->state().mark_weights_synced();
    }
    if (options_.scale_loss) scaler_.update(finite);
  }

  // The step is queued. Here the host waits for the first time.
  const float loss_value = to_scalar(loss);
  const float norm_value = to_scalar(norm);
  const bool finite = std::isfinite(norm_value + loss_value);
  return {.loss = loss_value,
          .gradient_norm = norm_value,
          .finite = finite,
          .overflowed = options_.scale_loss && !finite && std::isfinite(loss_value)};
}

BERTH_OUT_OF_LINE float stepper::loss_scale() const {
  return options_.scale_loss ? to_scalar(scaler_.scale) : 1;
}

BERTH_OUT_OF_LINE bool stepper::all_finite() const {
  // The extremes need no copy of a tensor, and unlike a sum they cannot overflow. A NaN wins both.
  std::vector<array> extremes;
  for (const state_entry& entry : access::of(std::as_const(optimizer_->state()))) {
    const array& values = entry.scales ? entry.scales : entry.values;
    if (!is_floating(values.type) || values.elements() == 0) continue;
    for (const reducer which : {reducer::minimum, reducer::maximum})
      extremes.push_back(
          reduce_variable("all_finite", {values}, which, dtype::f32, {}, false, false).value);
  }
  const bool finite = std::ranges::all_of(extremes, [](const array& extreme) {
    float value = 0;
    download(&value, extreme);
    return std::isfinite(value);
  });
  return sharded_ ? combined_over_ranks(*home_, {finite ? 1 : 0}, collective_op::min)[0] != 0
                  : finite;
}

BERTH_OUT_OF_LINE i64 stepper::wanted(i64 entry) const {
  return combined_over_ranks(*home_, {entry}, collective_op::max)[0];
}

BERTH_OUT_OF_LINE void stepper::saving(const std::function<void()>& work) const {
  if (!sharded_) return work();
  std::vector<state_entry> entries = access::of(std::as_const(optimizer_->state()));
  entries.insert(entries.end(), more_shards.begin(), more_shards.end());
  if (ranks_.rank() != 0) {
    work();
    for (i64 entry = wanted(-1); entry >= 0; entry = wanted(-1))
      gathered_slices(entries[static_cast<std::size_t>(entry)]).read_unchecked();
    return;
  }
  const scoped_value<shard_gather> gather(current_shard_gather(), [&](const array& shard) {
    const auto found = std::ranges::find_if(entries, [&](const state_entry& each) {
      return each.values.memory == shard.memory && each.values.offset == shard.offset;
    });
    require(found != entries.end(), "save: a shard is no part of this run's state");
    wanted(found - entries.begin());
    return gathered_slices(*found);
  });
  try {
    work();
  } catch (...) {
    wanted(-1);
    throw;
  }
  wanted(-1);
}

BERTH_OUT_OF_LINE void stepper::save(const std::filesystem::path& file,
                                     const training_state::notes_type& metadata) const {
  training_state::write(file, optimizer_->state(), access::of(scaler_.scale).value,
                        access::of(scaler_.good_steps).value, metadata);
}

BERTH_OUT_OF_LINE void stepper::restore(const training_state& state) {
  const erased_device_scope scope(*home_);
  state.restore(optimizer_->state(), scaler_);
  if (sharded_) share_slices(parameters_);
}

}  // namespace berth::detail
