// The flags that all training programs share, and the job that they describe.
#pragma once

#include <berth/train/start.hpp>

#include "model.hpp"

namespace examples {

/// Where the programs differ in those flags.
struct program_defaults {
  std::string name, description;
  std::string data;      ///< what --data holds
  std::string examples;  ///< what --batch counts
  double rate = 1e-5, full_rate = rate;
  double weight_decay = 0;
  double alpha_per_rank = 2;
  std::string quantize = "off";
  bool needs_model = true;
};

/// The flags by which a job's messages name its settings.
berth::setting_names flag_names();

/// The flags that trade memory for time on one rank. The plan chooses those that are not given.
void add_plan_flags(command_line& flags, berth::training_options& options,
                    berth::decoder_options& trained);

/// Adds the section "What is trained", and returns --full. There must be a --quantize already.
flag add_trained_flags(command_line& flags, berth::adapter_request& adapter,
                       berth::decoder_options& trained);

/// A program adds its own flags, and then calls `parse`, `open`, `read` and `load`.
class training_program {
 public:
  explicit training_program(program_defaults defaults);

  /// Returns false if it has only printed the help.
  bool parse(int argc, char** argv);

  /// Opens the model and any checkpoint, and completes `trained` and `options`. Loads no weight.
  void open(const berth::training_start::default_weights& fallback = {});

  const berth::decoder_weights<berth::any_family>& weights() const { return start->weights; }
  berth::dataset_options data_options() const;

  /// Prints a summary of the data on rank 0. `labelled` is false for prompts.
  void describe(const std::string& name, const berth::token_dataset& rows, bool labelled) const;

  struct data_sets {
    berth::token_dataset data;
    std::optional<berth::token_dataset> evaluation;
  };
  /// Reads and describes a file.
  berth::token_dataset read_one(const std::string& path, const data_check& check,
                                bool labelled = true) const;
  /// The same for --data and any --eval.
  data_sets read(const data_check& check, bool labelled = true) const;

  /// A `data_check` for programs that learn every sequence.
  void refuse_pairs(const berth::token_dataset& rows) const;

  /// Plans `job`, and loads the model on --devices.
  berth::decoder_handle load(berth::training_job& job);

  command_line flags;
  model_flags model;
  std::string data, eval;
  berth::adapter_request adapter;
  berth::decoder_options trained;
  berth::training_options options;
  std::optional<berth::training_start> start;

 private:
  void add_training();
  void add_results();

  program_defaults defaults_;
  std::string config_, schedule_, log_command_;
  std::int64_t max_length_ = 0;
};

}  // namespace examples
