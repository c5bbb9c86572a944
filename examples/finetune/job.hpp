// The flags as the library's `training_job`.
#pragma once

#include "../progress_bar.hpp"
#include "../training_start.hpp"
#include "settings.hpp"

namespace finetune {

using weights_type = berth::decoder_weights<berth::any_family>;

/// The same weights, quantized as `quantize` names it.
weights_type quantized(const weights_type& weights, const settings& asked,
                       const std::string& quantize);

/// A run's inputs, opened and checked before any weight is loaded.
struct job {
  job(const settings& given, std::size_t devices);
  job(const job&) = delete;
  job& operator=(const job&) = delete;
  ~job();

  /// The message for a plan that does not fit: `error`, and which flags would help. The devices are
  /// given with the limits of --max-memory, and without.
  std::string with_advice(const std::string& error, berth::dtype type, berth::device_kind kind,
                          const std::vector<berth::plan_device>& limited,
                          const std::vector<berth::plan_device>& unlimited);

  const settings& asked;
  examples::progress_bar loading{"loading"};
  examples::training_start start;
  const weights_type& weights = start.weights;
  berth::decoder_options model;
  berth::training_options options;
  std::optional<berth::training_job> training;

 private:
  void choose_what_to_train();
  berth::lora_options new_adapter() const;
};

}  // namespace finetune
