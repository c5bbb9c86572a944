// The training loop.
#pragma once

#include <berth/train/detail/display.hpp>
#include <berth/train/detail/job_saves.hpp>
#include <berth/train/detail/job_task.hpp>
#include <berth/train/detail/ranks.hpp>
#include <berth/train/detail/snapshot_budget.hpp>
#include <berth/train/detail/step_log.hpp>
#include <berth/train/detail/step_routers.hpp>
#include <berth/train/detail/together.hpp>

namespace berth::detail {

class job_loop {
 public:
  job_loop(job_state& job, const parameter_list& parameters, const job_task& task)
      : job_(job),
        options_(job.options),
        task_(task),
        ranks_(ranks_of(*task.home)),
        step_(*task.home, parameters,
              {options_.optimizer, options_.clip, /*scale_loss=*/job.type == dtype::f16},
              options_.shard_optimizer),
        saves_(job, step_),
        snapshots_(parameters),
        trace_(!options_.trace.empty()),
        done_(job.first_step),
        total_(job.schedule.total_steps) {
    if (job.resumed) step_.restore(*job.resumed);
    std::ranges::copy_if(parameters, std::back_inserter(tower_), in_tower, &parameter::name);
  }

  int run() try {
    log_.emplace(job_);
    job_.begun = true;
    announce();
    const stop_signals signals;
    display_.emplace(job_.output(), task_.measure(), done_, total_);
    if (job_.previous) try_resumed_save();
    if (done_ >= total_) saves_.save(done_);
    evaluate_start();
    while (done_ < total_ && stop_ == 0) advance();
    display_->end_line();
    // The last evaluation may have made the run long enough to be saved.
    if (job_.falls_back && !saves_.active() && agree(0).saves) saves_.save(done_);
    if (saves_.has_fallback()) guarded([&] { rehearse(); });
    saves_.confirm();
    display_->draw_curve();
    report();
    ranks_.barrier(*task_.home);  // a launcher ends every rank when the first has left
    return stop_ == 0 ? 0 : 128 + stop_;
  } catch (const failed_together&) {
    ranks_.barrier(*task_.home);
    throw;
  }

 private:
  using clock = std::chrono::steady_clock;

  void announce() {
    if (done_ > 0 && done_ >= total_) {
      return job_.say("the run has its ", total_, " steps already; raise ", options_.names.steps,
                      " to go on\n");
    }
    i64 trained = 0;
    for (const parameter& each : step_.parameters()) trained += each.shape().elements();
    job_.say("training ", trained, " parameters for ", total_, " steps; a step is ",
             options_.batch.size, " ", task_.examples, ", as ", job_.micro_batches,
             job_.micro_batches == 1 ? " micro-batch" : " micro-batches",
             ranks_.size() > 1 ? text(" on each of ", ranks_.size(), " ranks\n") : "\n");
    const bool patient = natural_number(environment("OMPI_MCA_odls_base_sigkill_timeout")) >= 10;
    if (job_.launch.launcher == launcher_kind::open_mpi && saves_.active() && !patient) {
      job_.say(
          "note: mpirun kills its ranks a second or two after Ctrl-C, perhaps before they have "
          "saved; to give them a minute, start it with --mca odls_base_sigkill_timeout 60\n");
    }
  }

  /// A run may have stopped between a save and the evaluation that was due with it.
  void evaluate_start() {
    const i64 every = options_.evaluate_every;
    const bool first = done_ == 0 && total_ > 0, last = done_ >= total_;
    const bool due = first ? task_.rewarded : last || (every > 0 && done_ % every == 0);
    if (!job_.evaluation || !due) return;
    const std::string key = "eval_" + task_.measure();
    const i64 logged = log_->resumed_line_has(key) ? 1 : 0;
    if (!last && combined_over_ranks(*task_.home, {logged}, collective_op::max)[0] != 0) return;
    nlohmann::ordered_json line = log_->take_resumed_line();
    const auto write = [&] {
      if (!line.is_null()) log_->write(line);
    };
    try {
      const std::optional<double> mean = evaluate();
      if (mean && first) line["step"] = 0;
      if (mean && !line.is_null()) line[key] = *mean;
    } catch (const std::exception&) {
      write();
      throw;
    }
    write();
    if (stop_ != 0 && !saves_.has_saved(done_)) saves_.save(done_);
  }

  struct timed_work {
    bool saves, takes_snapshot;
  };

  /// What the first rank's clock asks for after a step of so many seconds. It also sets `stop_`.
  timed_work agree(double step_seconds) {
    const double minutes = (job_.seconds() - last_save_) / 60;
    const bool first = ranks_.rank() == 0 && job_.saving();
    const bool overdue = options_.save_minutes > 0 && minutes >= options_.save_minutes;
    const bool saves = first && (saves_.active() ? overdue : !job_.is_brief());
    const bool copies = first && snapshots_.allows_after(step_seconds);
    const std::vector<i64> all = combined_over_ranks(
        *task_.home, {stop_signals::received(), saves ? 1 : 0, copies ? 1 : 0}, collective_op::max);
    stop_ = static_cast<int>(all[0]);
    if (all[1] != 0) saves_.activate();
    return {all[1] != 0, all[2] != 0};
  }

  /// One step, and the save and the evaluation that are due after it.
  void advance() {
    const double rate = job_.schedule(done_);
    const clock::time_point start = clock::now();
    step_work work;
    step_result result;
    nlohmann::ordered_json routing;
    guarded([&] {
      step_.optimizer().set_learning_rate(rate);
      work = next_work();
      if (task_.expect && done_ + 1 < total_) task_.expect(job_.batches.after(done_ + 1));
      const step_routers routers(job_, work.routed);
      const parameter_list idle = work.has_images ? parameter_list{} : tower_;
      result = step_.take(work.passes, &trace_, idle);
      while (result.overflowed && options_.retry_overflow && step_.loss_scale() >= 1)
        result = step_.take(work.passes, &trace_, idle);
      trace_.settle();
      accept(result);
      routing = routers.figures(*task_.home);
    });
    const std::chrono::duration<double> seconds = clock::now() - start;
    ++done_;
    const timed_work timed = agree(seconds.count());

    if (!options_.on_step)
      display_->show(task_.rewarded ? work.reward : result.loss, work.tokens, peaks());
    if (result.overflowed) {
      display_->end_line();
      job_.say("step ", done_, " overflowed f16 and was skipped; the loss scale is now ",
               step_.loss_scale(), "\n");
    }
    const auto steps_an_epoch = static_cast<double>(job_.batches.steps_an_epoch());
    nlohmann::ordered_json entry{
        {"step", done_},
        {"loss", result.loss},
        {"grad_norm", result.gradient_norm},
        {"tokens", work.counted},
        {"learning_rate", rate},
        {"epoch", static_cast<double>(done_) / steps_an_epoch},
        {"tokens_per_second", static_cast<double>(work.tokens) / seconds.count()}};
    if (task_.rewarded) entry["reward"] = work.reward;
    entry.update(routing);
    finish_step(std::move(entry), result, timed);
  }

  /// The save comes first, since an evaluation may be long, and may fail.
  void finish_step(nlohmann::ordered_json entry, const step_result& result, timed_work timed) {
    const auto due = [&](i64 every) {
      return done_ == total_ || (every > 0 && done_ % every == 0);
    };
    const bool evaluates = job_.evaluation && stop_ == 0 && due(options_.evaluate_every);
    bool saved = false;
    const auto save = [&] {
      saved = true;
      display_->end_line();
      saves_.save(done_);
      last_save_ = job_.seconds();
    };
    try {
      if (options_.on_step && ranks_.rank() == 0) options_.on_step(done_, result);
      step_.zero_grad();
      if (!evaluates) log_->write(entry);
      if (stop_ != 0 || timed.saves || due(options_.save_every)) {
        if (evaluates) log_->write_draft(entry);
        save();
      } else if (timed.takes_snapshot) {
        if (evaluates) log_->write_draft(entry);
        const double start = job_.seconds();
        saves_.take_snapshot(done_);
        snapshots_.spend(job_.seconds() - start);
      }
      if (!evaluates) return;
      if (const std::optional<double> mean = evaluate()) entry["eval_" + task_.measure()] = *mean;
      log_->write(entry);
      if (stop_ != 0 && !saved) save();
    } catch (const std::exception& error) {
      if (!saved && can_save_after(error)) saves_.save(done_);  // the steps so far are sound
      saves_.say_what_is_saved();
      throw;
    }
  }

  step_work next_work() const { return task_.work_on(job_.batches.after(done_)); }

  /// Throws for the step after `done_` unless it shows that the weights before it are sound.
  void accept(const step_result& result) {
    if (!result.finite && !result.overflowed) {
      throw not_finite(text(std::isfinite(result.loss) ? "the gradient" : "the loss", " at step ",
                            done_ + 1, " is not finite; ", job_.remedy()));
    }
    saves_.confirm();
  }

  /// Tries the weights with the step that would come next.
  void rehearse() {
    const step_result result = step_.rehearse(next_work().passes);
    step_.zero_grad();
    accept(result);
  }

  /// Its run was killed before a step from it had shown whether it is sound.
  void try_resumed_save() {
    try {
      rehearse();
    } catch (const not_finite& error) {
      job_.say(error.what(), "\n");
      step_.restore(*job_.previous);
      ranks_.barrier(*task_.home);  // all have read the files that are about to move
      saves_.give_up(done_);
      done_ = step_in(*job_.previous);
      job_.say("resuming after step ", done_, " instead\n");
      log_->go_back_to(done_);
      display_.emplace(job_.output(), task_.measure(), done_, total_);
    }
    job_.previous.reset();
  }

  /// If `work` throws, what the run has reached is kept apart from its last good save.
  void guarded(const std::function<void()>& work) {
    try {
      work();
    } catch (const not_finite&) {
      display_->end_line();
      saves_.give_up(done_);
      ranks_.barrier(*task_.home);  // the first rank to leave ends the one that saves
      throw;
    } catch (const std::exception& error) {
      display_->end_line();
      if (can_save_after(error)) saves_.rescue(done_);
      saves_.say_what_is_saved();
      throw;
    }
  }

  /// A sharded optimizer is saved by all ranks, and most failures are those of one.
  bool can_save_after(const std::exception& error) const {
    return !step_.is_sharded() || dynamic_cast<const failed_together*>(&error) != nullptr;
  }

  /// Nothing if a signal cuts it short. Resuming then makes it up.
  std::optional<double> evaluate() {
    const std::optional<double> mean = task_.evaluate();
    display_->end_line();
    if (!mean) {
      stop_ = agreed_signal(*task_.home);
      return {};
    }
    job_.say("evaluation ", task_.measure(), " after step ", done_, ": ", fixed(*mean, 4), "\n");
    saves_.keep_if_best(done_, task_.rewarded ? -*mean : *mean);
    return mean;
  }

  std::vector<std::size_t> peaks() const {
    std::vector<std::size_t> bytes;
    bytes.reserve(job_.places.size());
    for (device* place : job_.places) bytes.push_back(place->memory().peak);
    return bytes;
  }

  void report() {
    const setting_names& names = options_.names;
    for (const device_share& share : trace_.busy_shares())
      job_.say(share.device, " was busy ", fixed(100 * share.busy, 0), "% of the time\n");
    const std::string resuming =
        job_.falls_back ? text(names.out, " ", options_.out, " ", names.resume) : names.resume;
    if (stop_ != 0)
      job_.say("stopped after step ", done_,
               saves_.active() ? "; " + resuming + " continues from there\n" : "\n");
    if (saves_.active())
      job_.say("saved step ", done_, " in ", options_.out, "\n");
    else if (job_.weights.source())
      job_.say("nothing was saved, since there is no ", names.out, "\n");
    if (options_.trace.empty() || ranks_.rank() != 0) return;
    require_replaceable(names.trace, options_.trace);
    trace_.save(options_.trace);
  }

  job_state& job_;
  const training_options& options_;
  const job_task& task_;
  rank_group ranks_;
  stepper step_;
  parameter_list tower_;
  job_saves saves_;
  snapshot_budget snapshots_;
  double last_save_ = job_.seconds();
  trace trace_;
  std::optional<step_log> log_;
  std::optional<step_display> display_;
  i64 done_;  ///< the steps whose updates the weights have
  i64 total_;
  int stop_ = 0;  ///< the signal that any rank has had
};

}  // namespace berth::detail
