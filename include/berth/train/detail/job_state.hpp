// A job's inputs and outputs, opened and checked before any weight is loaded.
#pragma once

#include <berth/detail/backend/attention.hpp>
#include <berth/io/detail/sequence_images.hpp>
#include <berth/io/same_file.hpp>
#include <berth/models/costs.hpp>
#include <berth/models/save.hpp>
#include <berth/train/detail/content_hashes.hpp>
#include <berth/train/detail/metadata.hpp>
#include <berth/train/detail/paths.hpp>
#include <berth/train/detail/ranks.hpp>
#include <berth/train/detail/reference_policy.hpp>
#include <berth/train/save_folder.hpp>

#include <numeric>

namespace berth::detail {

struct job_state;

/// What a kind of job costs in memory and time.
class job_planner {
 public:
  virtual ~job_planner() = default;

  /// Also sets the job's `micro_batches` and `attention`.
  virtual model_cost costs(job_state& job, dtype type, device_kind kind, std::size_t devices) = 0;

  /// What to add to the error of a plan that does not fit. The devices come with the job's memory
  /// limits, and without them.
  virtual std::string advice(job_state& job, const std::vector<plan_device>& limited,
                             const std::vector<plan_device>& unlimited) = 0;
};

inline double mean_of(const metric_list& metrics, const std::string& name) {
  const auto found = std::ranges::find(metrics, name, &metric::name);
  require(found != metrics.end(), "training_job: the task's evaluation has no metric '", name, "'");
  return found->mean();
}

struct job_state {
  job_state(model_weights given_weights, const decoder_options& given_model, token_dataset rows,
            training_options given, std::optional<token_dataset> evaluation_rows)
      : options(std::move(given)),
        weights(std::move(given_weights)),
        model(weights.resolve(given_model)),
        data(std::move(rows)),
        evaluation(std::move(evaluation_rows)),
        batches(data, options.batch) {
    if (model.adapter != nullptr) model.adapter = &adapter.emplace(*model.adapter);
    if (options.custom_optimizer)
      options.optimizer.learning_rate = options.custom_optimizer->learning_rate;
    check_settings();
    if (!saving() && !options.only_evaluate && !options.fallback_out.empty()) {
      options.out = options.fallback_out;
      options.resume = options.keep_best = false;
      falls_back = true;
    }
    check_images(data);
    if (evaluation) check_images(*evaluation);
    check_paths();
    choose_schedule();
    if (const token_dataset* measured = options.only_evaluate ? &data : evaluated()) {
      batch_options in_order = options.batch;
      in_order.shuffle = false;
      evaluation_batches.emplace(*measured, in_order);
    }
    if (saving() || launch.size > 1)
      recorded = settings_of(options, schedule, data, weights, model.full);
    if (weights.expert_layers() > 0)
      recorded.push_back({"router_loss", text(router_loss()), "the routers' loss weighted by",
                          on_change::report, true});
    if (options.resume && saving()) open_checkpoint();
    // A checkpoint of an earlier release may have over-long sequences, and still resumes.
    if (!resumed) check_lengths(data);
    if (evaluation && (!resumed || resumed->has_note("data_contents"))) check_lengths(*evaluation);
    copies_reference =
        options.keep_reference && !options.only_evaluate &&
        (resumed ? resumed->has_note(reference_key)
                 : !model.lora || model.adapter != nullptr || !model.lora->modules_to_save.empty());
    if (!saving() && (options.resume || options.save_every > 0 || options.keep_best))
      say("warning: ", options.names.out, " is empty, so nothing will be saved\n");
    if (given_model.offload.weights && model.full)
      say("warning: ", options.names.offload, " weights has no effect, as no block is frozen\n");
    if (launch.rank == 0) open_outputs();
    if (saving()) contents_.emplace(weights, data, launch.rank % readers_, readers_);
  }
  job_state(const job_state&) = delete;
  job_state& operator=(const job_state&) = delete;

  ~job_state() {
    if (begun) return;
    if (saves) saves->reinstate();
    if (best) best->reinstate();
  }

  bool saving() const { return !options.out.empty(); }

  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  /// Whether the run has no `out` of its own, and is still too short to be saved without one.
  bool is_brief() const { return falls_back && seconds() < options.fallback_seconds; }

  /// Null on all ranks but 0. A `fallback_out` is made only now.
  save_folder* folder() {
    if (falls_back && launch.rank == 0 && !saves)
      saves.emplace(options.out, save_folder_options{false, options.names.out, output()});
    return saves ? &*saves : nullptr;
  }

  bool drops_out() const { return options.dropout && model.lora && model.lora->dropout > 0; }

  /// Waits for the hashes of the model's and the data's bytes, and checks any checkpoint's against
  /// them.
  void check_contents() {
    if (!contents_) return;
    const content_hashes::values found = contents_->get([&](u64 own) {
      if (readers_ == 1) return own;
      std::vector<i64> all(static_cast<std::size_t>(readers_));
      all[static_cast<std::size_t>(launch.rank)] = same_bits<i64>(own);
      all = combined_over_ranks(*places[0], all, collective_op::sum);
      return std::accumulate(all.begin(), all.end(), u64{0}, std::plus<u64>());
    });
    const setting_names& names = options.names;
    const std::vector<recorded_setting> more{
        {"base_contents", text(found.model), names.model, on_change::refuse_as_another, true},
        {"data_contents", text(found.data), names.data, on_change::refuse_as_another, true}};
    if (resumed) compare_settings(*resumed, more, names);
    recorded.insert(recorded.end(), more.begin(), more.end());
    contents_.reset();
  }

  /// Null on all ranks but 0.
  std::ostream* output() const { return launch.rank == 0 ? options.output : nullptr; }

  /// Prints on rank 0, after ending any progress line.
  template <class... Words>
  void say(const Words&... words) const {
    if (output() == nullptr) return;
    *output() << text(std::exchange(progress_line_open, false) ? "\n" : "", words...) << std::flush;
  }

  /// `costs` with the reference policy's copy of the trained weights, if the job needs one.
  model_cost with_reference_copy(model_cost costs) const {
    if (!copies_reference) return costs;
    const auto add_copy = [](part_cost& part) { part.weights += part.gradients; };
    std::ranges::for_each(costs.blocks, add_copy);
    add_copy(costs.embedding);
    add_copy(costs.head);
    if (costs.tower) add_copy(*costs.tower);
    if (costs.head_shard) add_copy(*costs.head_shard);
    return costs;
  }

  /// The share of the `reserved` bytes that `place`, one of `all`, has to leave free.
  std::size_t reserved_on(device* place, const std::vector<device*>& all) const {
    const auto shares_memory = [&](const device* other) {
      return place->backend().host_memory ? other == place : other->id() == place->id();
    };
    std::size_t bytes = 0;
    for (const auto& [holder, own] : reserved) bytes += shares_memory(holder) ? own : 0;
    return bytes / static_cast<std::size_t>(std::ranges::count_if(all, shares_memory));
  }

  int optimizer_shards() const {
    return options.shard_optimizer || model.shard_weights ? launch.size : 1;
  }

  bool eight_bit_moments() const {
    return options.optimizer.eight_bit && !options.custom_optimizer;
  }

  double router_loss() const { return options.router_loss.value_or(weights.config().router_loss); }

  i64 examples_per_rank() const {
    return (std::min(options.batch.size, batches.examples()) - 1) / launch.size + 1;
  }

  /// The advice in an error about a value that is not finite.
  std::string remedy() const {
    const setting_names& names = options.names;
    if (type != dtype::f16) return text("check the weights, or try a lower ", names.learning_rate);
    return text("the model's values may overflow f16, so set ", names.type,
                " to bf16 or f32; else check the weights, or try a lower ", names.learning_rate);
  }

  training_state::notes_type metadata_after(i64 done) const {
    training_state::notes_type all{
        {"step", text(done)}, {"lora", lora_metadata(model.lora)}, {"dtype", to_string(type)}};
    for (const recorded_setting& each : recorded) all[each.key] = each.value;
    if (copies_reference) all[reference_key] = reference_file;
    return all;
  }

  training_options options;
  launch_info launch = read_launcher();
  model_weights weights;
  decoder_options model;
  std::optional<peft_adapter> adapter;  ///< kept open, since a checkpoint may need its embedding
  token_dataset data;
  std::optional<token_dataset> evaluation;
  epoch_batches batches;
  std::optional<epoch_batches> evaluation_batches;
  rate_schedule schedule;
  std::vector<recorded_setting> recorded;

  std::optional<training_state> resumed;
  bool resumed_unconfirmed = false;
  std::optional<training_state> previous;  ///< the checkpoint before an unconfirmed one
  i64 first_step = 0;                      ///< the steps done before this run
  double best_loss = HUGE_VAL;
  std::string evaluation_hash, evaluation_contents;
  bool falls_back = false;  ///< `options.out` is the `fallback_out`
  /// Switching the adapters off would not give the reference policy.
  bool copies_reference = false;
  std::optional<reference_policy> reference;  ///< while a job with `keep_reference` runs

  // Only rank 0 has these.
  std::optional<save_folder> saves, best;
  companion_contents companions;

  std::unique_ptr<job_planner> planner;
  /// Optional: adds what a task needs beyond the cross-entropy.
  std::function<void(model_cost&, const decoder_workload&)> add_task_costs;
  /// The bytes that another model will take on each of its devices.
  std::vector<std::pair<device*, std::size_t>> reserved;

  // The plan sets these.
  std::function<void()> undo_choices;  ///< gives the settings back as the user had them
  std::vector<device*> places;
  dtype type = dtype::f32;
  std::size_t micro_batches = 1;
  attention_bounds attention;  ///< of the largest micro-batch, once it is planned

  bool begun = false;
  bool forecasting = false;  ///< the weights then stand for a checkpoint's, also if they are random
  mutable bool progress_line_open = false;

 private:
  const token_dataset* evaluated() const { return evaluation ? &*evaluation : nullptr; }

  void check_settings() const {
    const setting_names& names = options.names;
    require(options.steps.value_or(0) >= 0 && options.epochs >= 0 && options.save_every >= 0 &&
                options.evaluate_every >= 0,
            "training_job: a number of steps or epochs is negative");
    require(options.save_minutes >= 0 && options.fallback_seconds >= 0,
            "training_job: a time between saves is negative");
    require(options.micro_batches.value_or(1) >= 1,
            "training_job: there must be at least one micro-batch");
    require(options.warmup >= 0 && options.warmup < 0x1p62 &&
                (options.warmup < 1 || options.warmup == std::floor(options.warmup)),
            names.warmup, ": ", options.warmup,
            " is neither a whole number of steps nor a share of them below 1");
    require(options.optimizer.learning_rate >= 0 && std::isfinite(options.optimizer.learning_rate),
            names.learning_rate, ": ", options.optimizer.learning_rate,
            " is negative or not finite");
    require(router_loss() >= 0 && std::isfinite(router_loss()), "the routers' loss has the weight ",
            router_loss(), ", which is negative or not finite");
    require(options.router_loss.value_or(0) == 0 || weights.expert_layers() > 0,
            "the routers' loss has a weight, but this model has no experts");
    require(!options.keep_best || evaluation, "training_job: keep_best needs evaluation data");
    require(!options.only_evaluate || (!saving() && !evaluation),
            "training_job: only_evaluate measures the job's data, and saves nothing");
    require(options.only_evaluate || model.lora || model.full,
            "training_job: the model has nothing to train; give it lora, an adapter, or full");
  }

  /// The data may have been opened without the model's settings for images.
  void check_images(const token_dataset& rows) const {
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const auto media = problem_with_media(weights.config(), rows[i].ids, !rows[i].images.empty());
      if (!media.empty()) fail(rows.origin(i), ": ", media);
      const auto problem =
          problem_with_images(rows[i].ids, rows[i].images, weights.config().images);
      if (!problem.empty()) fail(rows.origin(i), ": ", problem, "; see dataset_options::images");
    }
  }

  void check_lengths(const token_dataset& rows) const {
    const i64 context = weights.config().context;
    for (std::size_t i = 0; i < rows.size() && context > 0; ++i) {
      const i64 longest = rows[i].longest_document();
      if (longest <= context) continue;
      const std::string& cutting = options.names.max_length;
      fail<file_error>(rows.origin(i), ": the sequence has ", longest,
                       " tokens, but the model's context is ", context, "; shorten it",
                       cutting.empty() ? "" : ", or have it cut with " + cutting);
    }
  }

  /// No output may be one of the inputs, or another output.
  void check_paths() const {
    const setting_names& names = options.names;
    std::vector<std::pair<std::string, std::filesystem::path>> paths{
        {names.out, options.out}, {names.log, options.log}, {names.trace, options.trace}};
    const std::size_t outputs = paths.size();
    paths.insert(paths.end(), options.inputs.begin(), options.inputs.end());
    if (const auto& source = weights.source()) {
      paths.emplace_back(names.model, source->folder());
      for (const char* file : {"config.json", "model.safetensors.index.json"})
        paths.emplace_back(names.model, source->folder() / file);
      for (const char* file : companion_files)
        paths.emplace_back(names.model, source->folder() / file);
      for (const auto& file : source->files()) paths.emplace_back(names.model, file);
    }
    for (const char* file : {"adapter_config.json", "adapter_model.safetensors"}) {
      if (adapter) paths.emplace_back(names.adapter, adapter->folder() / file);
    }
    paths.emplace_back("the data's tokenizer", data.tokenizer_folder());
    std::vector<const char*> saved{training_state_file,   reference_file,
                                   "adapter_config.json", "adapter_model.safetensors",
                                   "config.json",         "model.safetensors"};
    saved.insert(saved.end(), companion_files.begin(), companion_files.end());
    for (const char* file : saved) {
      if (!saving()) continue;
      paths.emplace_back(names.out, options.out / file);
      paths.emplace_back(names.out, options.out / best_folder / file);
    }
    for (std::size_t first = 0; first < outputs; ++first) {
      for (std::size_t other = first + 1; other < paths.size(); ++other) {
        require(!same_file(paths[first].second, paths[other].second), paths[first].first,
                " would overwrite ", paths[other].first, ": both are ", paths[other].second);
      }
    }
    require(!options.keep_best || !saving() || !weights.source() ||
                !same_file(options.out / best_folder, weights.source()->folder()),
            names.out, " would overwrite ", names.model, " with its best checkpoint");
  }

  void choose_schedule() {
    require(options.epochs <= std::numeric_limits<i64>::max() / batches.steps_per_epoch(),
            options.names.epochs, ": ", options.epochs, " are more steps than berth can count");
    const i64 total = options.only_evaluate
                          ? 0
                          : options.steps.value_or(options.epochs * batches.steps_per_epoch());
    // A share is rounded up, as transformers does.
    const double warmup = options.warmup < 1
                              ? std::ceil(options.warmup * static_cast<double>(total))
                              : options.warmup;
    schedule = {.peak = options.optimizer.learning_rate,
                .warmup_steps = static_cast<i64>(warmup),
                .total_steps = total,
                .decay = options.decay};
  }

  void open_checkpoint() {
    const std::filesystem::path& out = options.out;
    const auto state = save_folder::state_in(out);
    if (!state) {
      say("there is no checkpoint ", exists(out / training_state_file) ? "of the latest run " : "",
          "in ", out, " yet, so the run starts from the beginning\n");
      if (exists(out / training_state_file))
        say("the checkpoint there is an earlier run's; to resume that, first delete ",
            out / superseded_file, "\n");
      if (exists(out / failed_folder / training_state_file))
        say("the steps of a run that failed are in ", out / failed_folder, "\n");
      return;
    }
    resumed.emplace(*state);
    first_step = step_in(*resumed);
    const bool sampled = resumed->has_note(sampling_key);
    require(sampled == options.settings.contains(sampling_key), options.names.resume,
            ": the checkpoint was made ", sampled ? "by" : "without",
            " GRPO; to go on with another objective, start a new run from its weights");
    const std::string trained = compare_trained(*resumed, model, options.names);
    say(compare_settings(*resumed, recorded, options.names), trained, "resuming after step ",
        first_step, "\n");
    resumed_unconfirmed = exists(out / previous_folder);
    if (const auto before = save_folder::state_in(out / previous_folder)) previous.emplace(*before);
  }

  void open_outputs() {
    if (!options.log.empty()) require_writable(options.names.log, options.log);
    if (!options.trace.empty()) require_replaceable(options.names.trace, options.trace);
    if (!saving()) return;
    const std::filesystem::path& out = options.out;
    const std::filesystem::path start = resumed ? out : (adapter ? adapter->folder() : "");
    companions = read_companions(weights, start, data.tokenizer_folder());
    if (falls_back) {
      return say("there is no ", options.names.out, ", so if the run lasts over ",
                 options.fallback_seconds, " seconds, it saves into ", out, "\n");
    }
    saves.emplace(out, save_folder_options{resumed.has_value(), options.names.out, output()});
    if (options.keep_best || (!resumed && save_folder::state_in(out / best_folder))) open_best();
    saves->supersede();
    if (best) best->supersede();
  }

  /// An earlier best loss counts only if it is this run's, by the same measure on the same data.
  void open_best() {
    if (evaluation) {
      evaluation_hash = text(evaluation->fingerprint(), options.measure);
      evaluation_contents = text(hash_extras_and_images(*evaluation, false));
    }
    const auto file = save_folder::state_in(options.out / best_folder);
    if (resumed && file) {
      const training_state state(*file);
      if (state.has_note("eval_data") && state.note("eval_data") == evaluation_hash &&
          (!state.has_note("eval_contents") || state.note("eval_contents") == evaluation_contents))
        best_loss = std::stod(state.note("eval_loss"));
    }
    best.emplace(options.out / best_folder,
                 save_folder_options{std::isfinite(best_loss), options.names.out, output()});
  }

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  int readers_ = model.shard_weights ? launch.size : 1;  ///< that share the hashing of the model
  std::optional<content_hashes> contents_;  ///< last, as its thread reads the other members
};

}  // namespace berth::detail
