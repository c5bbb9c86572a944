// The training loop.
#pragma once

#include <berth/ops/detect_nan.hpp>
#include <berth/train/agreement.hpp>
#include <berth/train/detail/checkpointer.hpp>
#include <berth/train/detail/display.hpp>
#include <berth/train/detail/memory_plan.hpp>
#include <berth/train/detail/plan_search.hpp>
#include <berth/train/detail/ranks.hpp>
#include <berth/train/detail/step_log.hpp>
#include <berth/train/training_job.hpp>

namespace berth {
namespace detail {

/// What training and evaluating share: the task's batches and metrics, and the observers.
class task_runner {
 public:
  task_runner(job_state& job, basic_task& task)
      : job_(job), options_(job.options), task_(task), home_(task.home()) {
    observers_.push_back(std::make_shared<stop_signals>());
    if (job.launch.rank != 0) return;
    if (job.output() != nullptr) observers_.push_back(std::make_shared<progress_display>(job));
    if (!options_.log.empty()) observers_.push_back(std::make_shared<step_log>(job));
    observers_.insert(observers_.end(), options_.observers.begin(), options_.observers.end());
  }

  /// A job with `only_evaluate`. Returns the exit code.
  int evaluate_only() {
    notify(&training_observer::on_start, task_.traits(), 0, 0);
    const std::optional<double> mean = evaluate(0);
    notify(&training_observer::on_end);
    ranks_of(home_).barrier(home_);
    if (!mean || std::isfinite(*mean)) return stop_.value_or(0);
    throw not_finite(
        text("the evaluation ", task_.traits().measure, " is not finite; check the weights",
             job_.type == dtype::f16 ? ", or use bf16 or f32, as they may overflow f16" : ""));
  }

 protected:
  template <class Member, class... Values>
  void notify(Member member, const Values&... values) const {
    for (const auto& observer : observers_) ((*observer).*member)(values...);
  }

  double epoch() const {
    return static_cast<double>(done_) / static_cast<double>(job_.batches.steps_per_epoch());
  }

  /// Sets `stop_` if an observer on any rank asks for it, and returns the maximum over the ranks of
  /// each of `flags`, from the same collective.
  std::vector<i64> poll_observers(std::vector<i64> flags = {}) {
    i64 code = -1;
    for (const auto& observer : observers_)
      code = larger<i64>(code, observer->stop_request().value_or(-1));
    flags.push_back(code);
    flags = combined_over_ranks(home_, flags, collective_op::max);
    if (flags.back() >= 0) stop_ = static_cast<int>(flags.back());
    return flags;
  }

  /// The batch after `done` others, prepared by the task. The one after it is prefetched, unless
  /// this is the last of `total`.
  task_batch next_batch(bool training, i64 done, i64 total) {
    task_batch batch = batch_after(training, done);
    task_.next_batch(batch);
    if (done + 1 < total) task_.prefetch(batch_after(training, done + 1));
    return batch;
  }

  /// The task's measure of the weights after `step` steps, or nothing if the run is stopped first.
  std::optional<double> evaluate(i64 step) {
    const i64 batches = job_.evaluation_batches->steps_per_epoch();
    metric_list total;
    for (i64 i = 0; i < batches; ++i) {
      poll_observers();
      if (stop_) return {};
      for (const metric& each : task_.evaluate(next_batch(false, i, batches))) {
        const auto found = std::ranges::find(total, each.name, &metric::name);
        if (found == total.end()) {
          total.push_back(each);
        } else {
          found->sum += each.sum;
          found->count += each.count;
        }
      }
    }
    total = summed_over_ranks(std::move(total));
    const double measure = mean_of(total, task_.traits().measure);
    notify(&training_observer::on_evaluation, step, total);
    return measure;
  }

  /// Tensors have no doubles, so the ranks exchange their values' bits.
  metric_list summed_over_ranks(metric_list metrics) const {
    if (metrics.empty()) return metrics;
    const auto ranks = static_cast<std::size_t>(job_.launch.size);
    std::vector<double*> values;
    for (metric& each : metrics) values.insert(values.end(), {&each.sum, &each.count});
    std::vector<i64> bits(values.size() * ranks);
    for (std::size_t i = 0; i < values.size(); ++i) {
      bits[i * ranks + static_cast<std::size_t>(job_.launch.rank)] =
          same_bits<i64>(std::exchange(*values[i], 0));
    }
    bits = combined_over_ranks(home_, bits, collective_op::sum);
    for (std::size_t i = 0; i < bits.size(); ++i) *values[i / ranks] += same_bits<double>(bits[i]);
    return metrics;
  }

  job_state& job_;
  const training_options& options_;
  basic_task& task_;
  device& home_;
  std::vector<std::shared_ptr<training_observer>> observers_;
  std::optional<int> stop_;     ///< the exit code that an observer has asked for
  i64 done_ = job_.first_step;  ///< the steps whose updates the weights have

 private:
  task_batch batch_after(bool training, i64 done) const {
    const auto items_in = [&](const batch_rows& rows) {
      return options_.mean == mean_over::tokens ? rows.counted() : rows.examples();
    };
    task_batch batch{.data = !training && job_.evaluation ? &*job_.evaluation : &job_.data,
                     .training = training,
                     .position = {done_, job_.schedule.total_steps, epoch()},
                     .rows = (training ? job_.batches : *job_.evaluation_batches).after(done)};
    batch.micro_batches = batch.rows.share(job_.micro_batches, job_.launch.rank, job_.launch.size);
    for (batch_rows& part : batch.micro_batches) {
      if (!training || !job_.drops_out()) part.dropout_seeds.clear();
      batch.own_items += items_in(part);
    }
    if (training) batch.divisor = items_in(batch.rows);
    batch.tokens = batch.trained_tokens = batch.rows.tokens();
    batch.counted = batch.rows.counted();
    return batch;
  }
};

class training_loop : task_runner {
 public:
  training_loop(job_state& job, const parameter_list& parameters, basic_task& task)
      : task_runner(job, task),
        ranks_(ranks_of(home_)),
        step_(home_, parameters, {.clip = options_.clip, .scale_loss = job.type == dtype::f16},
              options_.custom_optimizer.value_or(optimizer_of<adamw>(options_.optimizer)),
              job.optimizer_shards() > 1),
        checkpoints_(job, step_),
        snapshots_(parameters),
        trace_(!options_.trace.empty()),
        total_(job.schedule.total_steps) {
    if (job.resumed) step_.restore(*job.resumed);
  }

  /// Returns the exit code.
  int run() try {
    notify(&training_observer::on_start, task_.traits(), done_, total_);
    job_.begun = true;
    announce();
    if (job_.previous) validate_resumed_checkpoint();
    if (done_ >= total_) checkpoints_.save(done_);
    evaluate_at_start();
    while (done_ < total_ && !stop_) train_step();
    // The last evaluation may have made the run long enough to be saved.
    if (job_.falls_back && !checkpoints_.active() && poll_clock(0).saves) checkpoints_.save(done_);
    if (checkpoints_.has_fallback()) guarded([&] { dry_run(); });
    checkpoints_.confirm();
    notify(&training_observer::on_end);
    report();
    ranks_.barrier(home_);  // a launcher ends every rank when the first has left
    return stop_.value_or(0);
  } catch (const failed_together&) {
    ranks_.barrier(home_);
    throw;
  }

 private:
  struct timed_work {
    bool saves, takes_snapshot;
  };

  void train_step() {
    const double start = job_.seconds();
    step_report report{.step = done_ + 1, .learning_rate = job_.schedule(done_)};
    guarded([&] {
      step_.optimizer().set_learning_rate(report.learning_rate);
      const task_batch batch = next_batch(true, done_, total_);
      do {
        report.result = step_.take(passes_on(batch), &trace_, batch.unused);
      } while (report.result.overflowed && options_.retry_overflow && step_.loss_scale() >= 1);
      trace_.settle();
      accept(report.result);
      report.metrics = summed_over_ranks(task_.metrics());
      report.tokens = batch.tokens;
      report.counted = batch.counted;
    });
    ++done_;
    report.seconds = job_.seconds() - start;
    report.epoch = epoch();
    report.evaluation_due = job_.evaluation && is_due(options_.evaluate_every);
    finish_step(report);
  }

  /// The checkpoint comes before the evaluation, which may be long, and may fail.
  void finish_step(step_report& report) {
    bool saved = false;
    const auto save = [&] {
      saved = true;
      checkpoints_.save(done_);
      last_save_ = job_.seconds();
    };
    try {
      if (options_.on_step && ranks_.rank() == 0) options_.on_step(done_, report.result);
      for (const auto& observer : observers_) observer->annotate(report);
      notify(&training_observer::on_step, report);
      if (report.result.overflowed) {
        job_.say("step ", done_, " overflowed f16 and was skipped; the loss scale is now ",
                 step_.loss_scale(), "\n");
      }
      step_.zero_grad();
      const timed_work timed = poll_clock(report.seconds);
      if (stop_ || timed.saves || is_due(options_.save_every)) {
        save();
      } else if (timed.takes_snapshot) {
        const double start = job_.seconds();
        checkpoints_.take_snapshot(done_);
        snapshots_.spend(job_.seconds() - start);
      }
      if (!report.evaluation_due || stop_) return;
      evaluate_and_keep_best();
      if (stop_ && !saved) save();
    } catch (const std::exception& error) {
      if (!saved && can_save_after(error)) checkpoints_.save(done_);  // the steps so far are sound
      checkpoints_.say_what_is_saved();
      throw;
    }
  }

  stepper::passes passes_on(const task_batch& batch) const {
    return [this, &batch](const array& scale, const pipeline_options& options) {
      return task_.erased_loss(batch, scale, options);
    };
  }

  bool is_due(i64 every) const { return done_ >= total_ || (every > 0 && done_ % every == 0); }

  /// What rank 0's clock calls for after a step of this length. It also polls the observers.
  timed_work poll_clock(double step_seconds) {
    const double minutes = (job_.seconds() - last_save_) / 60;
    const bool first = ranks_.rank() == 0 && job_.saving();
    const bool overdue = options_.save_minutes > 0 && minutes >= options_.save_minutes;
    const bool saves = first && (checkpoints_.active() ? overdue : !job_.is_brief());
    const bool copies = first && snapshots_.allows_after(step_seconds);
    const std::vector<i64> all = poll_observers({saves ? 1 : 0, copies ? 1 : 0});
    if (all[0] != 0) checkpoints_.activate();
    return {all[0] != 0, all[1] != 0};
  }

  void evaluate_and_keep_best() {
    const std::optional<double> mean = evaluate(done_);
    if (!mean) return;
    checkpoints_.keep_if_best(done_, task_.traits().higher_is_better ? -*mean : *mean);
    if (done_ < total_) poll_observers();  // for early stopping
  }

  /// Also for a run that has stopped between a checkpoint and the evaluation that was due with it.
  void evaluate_at_start() {
    const bool first = done_ == 0 && total_ > 0;
    if (!job_.evaluation ||
        !(first ? task_.traits().evaluate_first : is_due(options_.evaluate_every)))
      return;
    const i64 known = std::ranges::count_if(observers_, &training_observer::has_evaluation);
    if (done_ < total_ && combined_over_ranks(home_, {known}, collective_op::max)[0] != 0) return;
    evaluate_and_keep_best();
    if (stop_ && !checkpoints_.has_saved(done_)) checkpoints_.save(done_);
  }

  /// Throws unless the step after `done_` is finite, which confirms the latest checkpoint.
  void accept(const step_result& result) {
    if (!result.finite && !result.overflowed) {
      throw not_finite(text(std::isfinite(result.loss) ? "the gradient" : "the loss", " at step ",
                            done_ + 1, " is not finite; ", job_.remedy()));
    }
    checkpoints_.confirm();
  }

  /// Checks the weights with the next step, without its update.
  void dry_run() {
    const task_batch batch = next_batch(true, done_, done_);
    const step_result result = step_.dry_run(passes_on(batch));
    step_.zero_grad();
    accept(result);
  }

  /// Validates a checkpoint whose run died before a finite step confirmed it.
  void validate_resumed_checkpoint() {
    try {
      dry_run();
    } catch (const not_finite& error) {
      job_.say(error.what(), "\n");
      step_.restore(*job_.previous);
      ranks_.barrier(home_);  // all ranks have read the files that are about to move
      checkpoints_.give_up(done_);
      done_ = step_in(*job_.previous);
      job_.say("resuming after step ", done_, " instead\n");
      notify(&training_observer::on_start, task_.traits(), done_, total_);
    }
    job_.previous.reset();
  }

  /// If `work` throws, the weights are saved apart from the last good checkpoint.
  void guarded(const std::function<void()>& work) {
    try {
      work();
    } catch (const not_finite&) {
      checkpoints_.give_up(done_);
      ranks_.barrier(home_);  // the launcher would end rank 0 while it saves
      throw;
    } catch (const std::exception& error) {
      if (can_save_after(error)) checkpoints_.rescue(done_);
      checkpoints_.say_what_is_saved();
      throw;
    }
  }

  /// Saving sharded state needs all ranks, but most errors strike only one.
  bool can_save_after(const std::exception& error) const {
    return !step_.is_sharded() || dynamic_cast<const failed_together*>(&error) != nullptr;
  }

  void announce() const {
    if (done_ > 0 && done_ >= total_) {
      return job_.say("the run has its ", total_, " steps already; raise ", options_.names.steps,
                      " to go on\n");
    }
    const i64 width = options_.batch.rows_an_example;
    std::string examples = task_.traits().examples;
    if (examples.empty())
      examples = width == 1 ? "sequences" : text("examples of ", width, " sequences");
    job_.say("training ", trained_elements(step_.parameters()), " parameters for ", total_,
             " steps; a step is ", options_.batch.size, " ", examples, ", as ", job_.micro_batches,
             job_.micro_batches == 1 ? " micro-batch" : " micro-batches",
             ranks_.size() > 1 ? text(" on each of ", ranks_.size(), " ranks\n") : "\n");
    const bool patient = natural_number(environment("OMPI_MCA_odls_base_sigkill_timeout")) >= 10;
    if (job_.launch.launcher == launcher_kind::open_mpi && checkpoints_.active() && !patient) {
      job_.say(
          "note: mpirun kills its ranks a second or two after Ctrl-C, perhaps before they have "
          "saved; to give them a minute, start it with --mca odls_base_sigkill_timeout 60\n");
    }
  }

  void report() {
    const setting_names& names = options_.names;
    for (const device_share& share : trace_.busy_shares())
      job_.say(share.device, " was busy ", fixed(100 * share.busy, 0), "% of the time\n");
    const std::string resuming =
        job_.falls_back ? text(names.out, " ", options_.out, " ", names.resume) : names.resume;
    if (stop_)
      job_.say("stopped after step ", done_,
               checkpoints_.active() ? "; " + resuming + " continues from there\n" : "\n");
    if (checkpoints_.active())
      job_.say("saved step ", done_, " in ", options_.out, "\n");
    else if (job_.weights.source())
      job_.say("nothing was saved, since there is no ", names.out, "\n");
    if (options_.trace.empty() || ranks_.rank() != 0) return;
    require_replaceable(names.trace, options_.trace);
    trace_.save(options_.trace);
  }

  rank_group ranks_;
  stepper step_;
  checkpointer checkpoints_;
  snapshot_budget snapshots_;
  double last_save_ = job_.seconds();
  trace trace_;
  i64 total_;
};

/// Call it before a checkpoint is restored into the parameters.
inline std::optional<reference_policy> reference_for(const job_state& job,
                                                     const parameter_list& parameters) {
  if (!job.options.keep_reference) return {};
  if (!job.copies_reference) return reference_policy();
  if (!job.resumed) return reference_policy(parameters);
  const safetensors_file saved(job.options.out / reference_file);
  return reference_policy(parameters, &saved);
}

}  // namespace detail

BERTH_OUT_OF_LINE training_job::training_job(const model_weights& weights,
                                             const decoder_options& model, token_dataset data,
                                             training_options options,
                                             std::optional<token_dataset> evaluation)
    : state_(std::make_shared<detail::job_state>(weights, model, std::move(data),
                                                 std::move(options), std::move(evaluation))) {
  state_->planner = std::make_unique<detail::sequence_planner>();
}

BERTH_OUT_OF_LINE const decoder_options& training_job::plan_on(
    const std::vector<detail::device*>& places, dtype type) {
  using namespace detail;
  job_state& job = *state_;
  const training_options& options = job.options;
  require(!places.empty(), "training_job: a plan needs at least one device");
  job.type = type;
  if (job.resumed) {
    job.say(compare_settings(
        *job.resumed, {{"dtype", to_string(type), options.names.type, on_change::report, true}},
        options.names));
  }
  const auto devices_within = [&](const std::vector<std::size_t>& limits) {
    auto all = agree_on_devices(places, limits, options.names.devices);
    for (std::size_t d = 0; d < all.size(); ++d)
      all[d].limit -= std::min(all[d].limit, job.reserved_on(places[d], places));
    return all;
  };
  const auto devices = devices_within(options.memory_limits);
  if (job.undo_choices) job.undo_choices();
  plan_search search(job, type, places[0]->id().kind, devices);
  job.undo_choices = [search] { search.undo(); };
  const split_plan chosen = search.run();
  job.say("the plan, in ", type, ":\n", chosen);
  if (const std::string choices = search.choices(); !choices.empty())
    job.say(chosen.fits() ? "the planner has chosen " : "the planner came closest with ", choices,
            "\n");
  try {
    job.model.blocks = chosen.blocks();
    job.model.offload.group = chosen.group;
  } catch (const out_of_memory& error) {
    const auto unlimited = devices_within({});
    throw out_of_memory(text(error.what(), "; ", job.planner->advice(job, devices, unlimited)));
  }
  for (std::size_t d = 0; d < places.size() && !options.memory_limits.empty(); ++d)
    places[d]->set_limit(devices[d].limit + job.reserved_on(places[d], places));
  job.places = places;
  return job.model;
}

BERTH_OUT_OF_LINE job_forecast training_job::forecast(const std::vector<std::size_t>& gpu_bytes,
                                                      dtype type) {
  using namespace detail;
  job_state& job = *state_;
  require(!gpu_bytes.empty() && job.places.empty(),
          "training_job: a forecast needs at least one GPU, and must come before `plan`");
  constexpr std::size_t context_bytes = std::size_t{512} << 20;
  std::vector<plan_device> devices;
  devices.reserve(gpu_bytes.size());
  for (const std::size_t bytes : gpu_bytes) {
    devices.push_back({text("cuda:", devices.size()),
                       gpu_tuning.plannable(bytes - std::min(bytes, context_bytes))});
  }
  const scoped_value forecasting(job.forecasting, true);
  if (job.undo_choices) job.undo_choices();
  plan_search search(job, type, device_kind::gpu, devices);
  job.undo_choices = [search] { search.undo(); };
  job_forecast made{search.run(), job.micro_batches, "", search.switch_names()};
  if (!made.plan.fits()) made.advice = job.planner->advice(job, devices, devices);
  return made;
}

BERTH_OUT_OF_LINE int training_job::run(const decoder_handle& model, basic_task& task) {
  using namespace detail;
  job_state& job = *state_;
  require(!job.places.empty() && job.places[0] == &model.home() && job.type == model.type,
          "training_job: there is no plan for a model in ", model.type, " that starts on ",
          model.home().name(), "; call plan with its devices and its type");
  require(&task.home() == &model.home(), "training_job: the task's loss is on ", task.home().name(),
          ", but must be on the model's first device, ", model.home().name());
  require(!job.begun, "training_job: it has run already; make another, with resume");
  job.check_contents();
  std::string all =
      text(job.schedule.total_steps, " ", job.resumed_unconfirmed, " ", job.previous.has_value(),
           " ", job.saving(), " ", job.optimizer_shards(), " ", job.options.keep_best, " ",
           job.falls_back, " ", job.model.split_head);
  if (job.model.shard_weights) all += text(" ", job.micro_batches, " ", job.model.offload.group);
  for (const auto& [key, value] : job.metadata_after(job.first_step)) all += " " + value;
  require(all_ranks_have(model.home(), all),
          "the ranks differ in their data, model, checkpoint, settings or compute type; every rank "
          "must see the same files");
  const detect_nan watch(job.options.detect_nan || nan_hook() != nullptr);
  const scoped_value bounds(pass_context::current().attention, job.attention);
  const scoped_value rounds(pass_context::current().lockstep_micro_batches, job.micro_batches);
  const scoped_value reference(job.reference, reference_for(job, model.parameters()));
  const auto whole =
      with_model_needs(task, model.parameters(), job.weights.expert_layers(), job.router_loss());
  if (job.options.only_evaluate) return task_runner(job, *whole).evaluate_only();
  return training_loop(job, model.parameters(), *whole).run();
}

BERTH_OUT_OF_LINE int training_job::run(const decoder_handle& model) {
  return run(model, *finetune_task(model));
}

BERTH_OUT_OF_LINE void training_job::with_reference(const std::function<void()>& work) const {
  const auto& reference = state_->reference;
  if (!reference) detail::fail("with_reference: the job must be running, and have keep_reference");
  reference->during(work);
}

BERTH_OUT_OF_LINE const token_dataset& training_job::data() const { return state_->data; }

BERTH_OUT_OF_LINE std::optional<decoder_options> saved_model_options(
    const std::filesystem::path& out) {
  const auto file = out.empty() ? std::nullopt : save_folder::state_in(out);
  if (!file) return {};
  decoder_options options{.lora = detail::lora_in(training_state(*file))};
  options.full = !options.lora;
  return options;
}

}  // namespace berth
