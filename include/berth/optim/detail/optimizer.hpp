// What the optimizers share: parameters, the state beside each, and its names in a save.
#pragma once

#include <berth/nn/parameters.hpp>

#include <string>
#include <vector>

namespace berth::detail {

struct device_step;
struct leaf_part;
class stepper;

/// One array of an optimizer, as a training state sees it.
struct state_entry {
  /// A weight that is listed twice has a name for each listing. It is saved under the first.
  std::vector<std::string> names;
  array values;
  bool saved = true;  ///< false for what an earlier entry of these names gives, or a copy of it
  std::shared_ptr<const leaf_part> part{};  ///< if the values are only part of what is saved
};

class optimizer {
 public:
  optimizer(const optimizer&) = delete;
  optimizer& operator=(const optimizer&) = delete;

  /// The list as it was given.
  const parameter_list& parameters() const { return parameters_; }

  /// Forgets all gradients, and frees their memory.
  void zero_grad();

 protected:
  /// Each parameter gets an array of zeros for each of up to two `moments`, which name them.
  optimizer(const char* name, parameter_list parameters, std::vector<const char*> moments);
  optimizer(optimizer&&) = default;
  optimizer& operator=(optimizer&&) = default;
  [[gnu::noinline]] ~optimizer() = default;

  /// Does all that can run out of memory, so that a step updates every device or none.
  std::vector<device_step> prepare_step(const array& condition, bool vectors_apart = false);

  /// From now on each device has a count of the steps, since a skipped step is decided there.
  void count_steps();

  double checked_rate(double rate) const;

 private:
  friend struct access;
  friend class stepper;

  struct parameter_state {
    array master, first_moment, second_moment;
    u64 weight_version = 0;  ///< of the weight's memory, when it last agreed with the master copy
  };

  /// A master copy takes each element that has been written to its 16-bit weight from outside. The
  /// others keep their low bits.
  void sync_master_weights() const;

  /// All writes so far have left each weight as its master copy rounds.
  void mark_weights_synced();

  /// `weight.NAME` is the master copy where there is one. A parameter whose name is taken gets
  /// `#2`, `#3` and so on after it.
  std::vector<state_entry> erased() const;

  const char* name_;
  parameter_list parameters_;
  std::vector<const char*> moments_;
  std::vector<device_parameters> groups_;
  std::vector<parameter_state> states_;  ///< by position; empty where a weight is listed again
  std::vector<array> steps_;             ///< by group
};

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/optim/detail/optimizer.inl>
#endif
