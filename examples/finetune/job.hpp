// A run's inputs, opened and checked before any weight is loaded.
#pragma once

#include <berth/models/llama_loader.hpp>
#include <berth/models/token_batch.hpp>
#include <berth/optim/training_state.hpp>
#include <berth/parallel/pipeline.hpp>

#include "../progress_bar.hpp"
#include "save_folder.hpp"
#include "settings.hpp"

namespace finetune {

/// The rows of one step over all ranks.
struct step_rows {
  std::vector<berth::token_row> rows;
  std::vector<std::uint64_t> dropout_seeds;  ///< one a row, or none
};

struct job {
  job(const settings& given, std::size_t devices);

  /// The rows of the step that follows `done` steps. They depend on nothing else, so that resuming
  /// needs no more than the step's number.
  step_rows rows_after(std::int64_t done);

  /// The most rows that a rank gets in a step.
  std::int64_t rows_a_rank() const {
    return (std::min(asked.batch, static_cast<std::int64_t>(data.size())) - 1) / launch.size + 1;
  }

  /// The rows of --eval, in batches.
  std::vector<std::vector<berth::token_row>> evaluation_batches() const;

  /// What a save records beside the tensors.
  berth::training_state::notes_type notes(std::int64_t done) const;

  /// Standard output on rank 0, and nowhere on the others.
  std::ostream& out();

  settings asked;
  berth::launch_info launch = berth::read_launcher();
  examples::progress_bar loading{"loading"};
  berth::llama_weights weights;
  berth::token_dataset data;
  std::optional<berth::token_dataset> evaluation;
  std::optional<berth::training_state> resumed;
  std::optional<berth::peft_adapter> adapter;
  berth::llama_options model;
  berth::rate_schedule schedule;
  std::int64_t first_step = 0;  ///< those done before this run
  std::size_t micro_batches = 1;
  std::optional<save_folder> saves;  ///< on rank 0

 private:
  std::int64_t steps_an_epoch() const {
    return (static_cast<std::int64_t>(data.size()) - 1) / asked.batch + 1;
  }
  void choose_what_to_train();
  void compare_with_save();

  std::string model_note_;
  std::ostream nowhere_{nullptr};
  std::int64_t ordered_epoch_ = -1;
  std::vector<std::size_t> order_;
};

/// A model of any element type and split, whose batches start on `First`.
template <class First>
struct loaded_model {
  berth::pipeline<berth::token_batch<First>, berth::tensor<float, First>> pipeline;
  berth::parameter_list parameters;
  berth::dtype type;
  std::vector<berth::memory_stats (*)()> memory;  ///< of each device
};

/// Returns the exit code.
template <class First>
int train(job& work, const loaded_model<First>& model);

}  // namespace finetune
