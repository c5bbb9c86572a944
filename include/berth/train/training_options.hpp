// The settings of a `training_job`.
#pragma once

#include <berth/optim/schedule.hpp>
#include <berth/parallel/plan.hpp>
#include <berth/train/observer.hpp>

#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <optional>

namespace berth {

/// What the losses of a step, or of an evaluation, are averaged over.
enum class mean_over : std::uint8_t { tokens, examples };

/// How a job's messages name its settings. A program gives its own flags.
struct setting_names {
  std::string model = "base model", data = "data set", full = "full";
  std::string type = "the compute type", devices{}, dropout = "dropout";
  std::string batch = "batch size", seed = "seed", no_shuffle = "file order";
  std::string steps = "steps", epochs = "epochs";
  std::string learning_rate = "learning rate", warmup = "warm-up", decay = "decay";
  std::string weight_decay = "weight decay", decay_only_matrices = "on matrices only";
  std::string clip = "clip";
  std::string out = "out", resume = "resume", log = "log", trace = "trace";
  std::string max_length{};  ///< the setting that truncates long sequences, if there is one
  std::string adapter = "the adapter", quantize = "quantization";
  std::string lora_rank = "rank", lora_alpha = "alpha", lora_targets = "targets";
  std::string split = "split", micro_batches = "micro_batches", recompute = "recompute";
  std::string shard_optimizer = "shard_optimizer", memory_limits = "memory limit";
  std::string split_head = "split_head";
  std::string offload = "offload", shard_weights = "shard_weights";
  std::string eight_bit = "eight_bit";
};

/// What `training_job::plan` may switch on by itself, in order to fit or to be faster.
struct plan_choices {
  bool recompute = true, offloading = true;
  /// These change what a model's `parameters()` are, and a split head serves only the library's
  /// tasks.
  bool sharding = false, split_head = false;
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

  std::optional<std::int64_t> micro_batches{};  ///< on a rank; by default the plan chooses
  split_choice split = split_policy::fastest;
  std::vector<std::size_t> memory_limits{};  ///< bytes for every device, or for each

  std::filesystem::path out{};  ///< the checkpoint folder
  std::int64_t save_every = 0;  ///< steps; besides, a run saves at its end and on Ctrl-C
  bool resume = false;          ///< go on from the checkpoint in `out`, if there is one
  std::int64_t evaluate_every = 0;
  bool keep_best = false;      ///< keep the best checkpoint in `out`/best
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

  /// ZeRO-1: each rank keeps only its share of the optimizer's state and the master weights.
  bool shard_optimizer = false;
  /// Names what is evaluated, such as a reward. If it changes, `keep_best` starts afresh.
  std::string measure{};
  /// The weight of the routers' auxiliary loss; by default that of the model's configuration.
  std::optional<double> router_loss{};

  double save_minutes = 10;  ///< a run also saves after this long without saving; 0 for never
  /// Replaces an empty `out` once the run has lasted `fallback_seconds`.
  std::filesystem::path fallback_out{};
  double fallback_seconds = 60;

  /// Keeps the initial model as the reference policy, for `training_job::with_reference`.
  bool keep_reference = false;
  bool dropout = true;  ///< whether adapters apply theirs
  /// A step whose f16 gradients overflow is taken again with a lower scale, instead of skipped.
  bool retry_overflow = false;
  /// Rank 0 calls it instead of printing a step's progress. The clipped gradients are still there.
  std::function<void(std::int64_t step, const step_result&)> on_step{};

  /// Replaces AdamW and `optimizer`, such as `optimizer_of<sgd>(sgd_options{...})`.
  std::optional<optimizer_factory> custom_optimizer{};
  /// Rank 0 tells these, after its display and its log.
  std::vector<std::shared_ptr<training_observer>> observers{};
  plan_choices automatic{};
  bool detect_nan = false;  ///< runs under `berth::detect_nan`
};

}  // namespace berth
