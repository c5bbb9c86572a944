// The settings of a `training_job`.
#pragma once

#include <berth/optim/schedule.hpp>
#include <berth/parallel/plan.hpp>
#include <berth/train/batches.hpp>
#include <berth/train/step_options.hpp>

#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <optional>

namespace berth {

/// What the losses of a step, or of an evaluation, are averaged over.
enum class mean_over : std::uint8_t { tokens, examples };

/// The words by which a job's messages refer to its settings. A program gives its own flags.
struct setting_names {
  std::string model = "base model", data = "data set", full = "full";
  std::string type = "the compute type", devices{}, dropout = "dropout";
  std::string batch = "batch size", seed = "seed", no_shuffle = "file order";
  std::string steps = "steps", epochs = "epochs";
  std::string learning_rate = "learning rate", warmup = "warm-up", decay = "decay";
  std::string weight_decay = "weight decay", decay_only_matrices = "on matrices only";
  std::string clip = "clip";
  std::string out = "out", resume = "resume", log = "log", trace = "trace";
  std::string max_length{};  ///< what would cut a row that is too long
};

/// docs/training.md describes each setting.
struct training_options {
  batch_options batch{};
  mean_over mean = mean_over::tokens;

  std::optional<std::int64_t> steps{};  ///< the run's total, which may grow on resuming
  std::int64_t epochs = 1;              ///< if `steps` is not given
  adamw_options optimizer{};            ///< its learning rate is the schedule's peak
  double warmup = 0;                    ///< steps, or below 1 a share of all steps
  berth::decay decay = decay::constant;
  float clip = 1;  ///< or 0 for no clipping

  std::optional<std::int64_t> micro_batches{};  ///< on a rank; by default up to 4 a device
  split_choice split = split_policy::fastest;
  std::vector<std::size_t> memory_limits{};  ///< bytes for every device, or for each

  std::filesystem::path out{};  ///< the save folder
  std::int64_t save_every = 0;  ///< steps; besides, a run saves at its end and on Ctrl-C
  bool resume = false;          ///< go on from the save in `out`, if there is one
  std::int64_t evaluate_every = 0;
  bool keep_best = false;      ///< keep the save with the lowest evaluation loss in `out`/best
  bool only_evaluate = false;  ///< measure the loss of the job's data, and train nothing

  std::filesystem::path log{};        ///< gets a JSON line a step
  std::filesystem::path trace{};      ///< gets a Chrome trace
  std::ostream* output = &std::cout;  ///< gets rank 0's plan and progress; may be null

  /// What an adapter's configuration names as its base; by default as `save_adapter` does.
  std::string base_model{};
  /// The program's own settings by name. They must be the same on all ranks, and on resuming.
  std::map<std::string, std::string> settings{};
  /// The program's own input files, each with its name. No output may overwrite one.
  std::vector<std::pair<std::string, std::filesystem::path>> inputs{};
  setting_names names{};

  /// Each rank keeps only its share of AdamW's moments and of the master weights.
  bool shard_optimizer = false;
  /// Names what is evaluated, such as a reward. If it changes, `keep_best` starts afresh.
  std::string measure{};
  /// The weight of the routers' auxiliary loss; by default that of the model's configuration.
  std::optional<double> router_loss{};

  double save_minutes = 10;  ///< a run also saves after so long without a save; 0 for never
  /// Takes the place of an empty `out` once the run has lasted `fallback_seconds`.
  std::filesystem::path fallback_out{};
  double fallback_seconds = 60;

  /// Keeps the model as the run has found it, for `training_job::with_reference`.
  bool keep_reference = false;
  bool dropout = true;  ///< whether adapters apply theirs
  /// A step whose f16 gradients overflow is taken again with a lower scale, instead of skipped.
  bool retry_overflow = false;
  /// Rank 0 calls it instead of printing a step's progress. The clipped gradients are still there.
  std::function<void(std::int64_t step, const step_result&)> on_step{};
};

}  // namespace berth
