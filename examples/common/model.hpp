// The flags that choose a model and its devices, for training and for generation.
#pragma once

#include <berth/io/dataset.hpp>
#include <berth/io/open_model.hpp>
#include <berth/models/model_weights.hpp>
#include <berth/parallel/plan.hpp>

#include "flags.hpp"
#include "progress_bar.hpp"

namespace examples {

class model_flags {
 public:
  /// Adds --model, --adapter and --quantize, and returns the first.
  flag add_model(command_line& flags);
  /// Adds --devices, --dtype, --split and --max-memory.
  void add_devices(command_line& flags);

  std::optional<berth::dtype> type() const;
  berth::split_choice split(const berth::model_weights& weights) const;
  std::vector<std::size_t> memory_limits() const;

  /// Warns on rank 0 if --quantize leaves matrices alone that the checkpoint stores quantized.
  void report_quantization(const berth::model_weights& weights, std::ostream& out) const;

  progress_bar loading{"loading"};
  berth::model_request request{.model = "", .progress = loading.callback()};
  std::string devices = "auto";

 private:
  std::string type_, split_ = "auto", max_memory_;
};

/// Throws for data that a program cannot use.
using data_check = std::function<void(const berth::token_dataset&)>;

/// Opens a data file for a model, with its images if the model takes any.
berth::token_dataset open_data(const std::string& path, const berth::model_weights& weights,
                               berth::dataset_options options, const data_check& check = {});

}  // namespace examples
