// The optimizers' base class: parameters, their state, and its names in a checkpoint.
#pragma once

#include <berth/nn/parameters.hpp>

#include <string>
#include <vector>

namespace berth::detail {

struct device_step;
struct leaf_part;
class stepper;

/// One named array of an optimizer's state dict.
struct state_entry {
  /// A weight that is listed twice has a name for each listing. It is saved under the first.
  std::vector<std::string> names;
  array values;
  bool saved = true;  ///< false if an earlier entry of the same name holds these values
  std::shared_ptr<const leaf_part> part{};  ///< set if the values are a shard
  array scales{}, levels{};                 ///< set if the values are 8-bit codes

  /// The type in a checkpoint, which has 8-bit moments as floats.
  dtype type() const { return scales ? dtype::f32 : values.type; }
  /// The values in that type.
  BERTH_LAZY array read() const;
  /// Overwrites them from a dense array of that type, with as many elements.
  BERTH_LAZY void write(const array& stored) const;
};

class optimizer {
 public:
  optimizer(const optimizer&) = delete;
  optimizer& operator=(const optimizer&) = delete;

  /// The list as it was given.
  const parameter_list& parameters() const { return parameters_; }

  /// Frees all gradients.
  BERTH_LAZY void zero_grad();

 protected:
  /// `moments` names up to two zero-initialized state arrays per parameter. `eight_bit` is for
  /// AdamW's two.
  BERTH_LAZY optimizer(const char* name, parameter_list parameters,
                       std::vector<const char*> moments, bool eight_bit = false);
  optimizer(optimizer&&) = default;
  optimizer& operator=(optimizer&&) = default;
  [[gnu::noinline]] ~optimizer() = default;

  /// Makes all allocations of a step up front, so that it updates every device or none.
  BERTH_LAZY std::vector<device_step> prepare_step(const array& condition,
                                                   bool vectors_apart = false);

  /// Gives each device a step counter, since a device decides by itself whether to skip a step.
  BERTH_LAZY void count_steps();

  BERTH_LAZY double checked_rate(double rate) const;

 private:
  friend struct access;
  friend class stepper;

  struct parameter_state {
    array master, first_moment, second_moment;
    array moment_scales{};   ///< [2, blocks], if the moments have 8 bits
    u64 weight_version = 0;  ///< of the weight's memory, when it last agreed with the master copy
  };

  /// Copies outside writes to 16-bit weights into their master copies. Unchanged elements keep
  /// their full precision.
  BERTH_LAZY void sync_master_weights() const;

  /// Records that each weight now equals its rounded master copy.
  BERTH_LAZY void mark_weights_synced();

  /// `weight.NAME` is the master copy where there is one. A parameter whose name is taken gets
  /// `#2`, `#3` and so on after it.
  BERTH_LAZY std::vector<state_entry> erased() const;

  const char* name_;
  parameter_list parameters_;
  std::vector<const char*> moments_;
  std::vector<device_parameters> groups_;
  std::vector<parameter_state> states_;  ///< by position; empty where a weight is listed again
  std::vector<array> steps_;             ///< by group
  std::vector<array> levels_;            ///< by group: [2, 256] with `eight_bit`, or absent
};

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/optim/detail/optimizer.inl>
#endif
