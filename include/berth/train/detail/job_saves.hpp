// When a run's weights are saved, where, and what becomes of a save from which a step fails.
#pragma once

#include <berth/base/error.hpp>
#include <berth/train/detail/job_state.hpp>
#include <berth/train/detail/stepper.hpp>
#include <berth/train/detail/stop_signals.hpp>

#include <condition_variable>
#include <mutex>
#include <thread>

namespace berth::detail {

/// All ranks call this alike and know the same of the saves, though only the first writes them.
class job_saves {
 public:
  job_saves(job_state& job, stepper& step)
      : job_(job),
        step_(step),
        active_(job.saving() && !job.falls_back),
        on_trial_(job.resumed_on_trial),
        before_(job.previous ? std::optional(step_in(*job.previous)) : std::nullopt) {
    if (job.resumed) saved_ = job.first_step;
  }
  job_saves(const job_saves&) = delete;
  job_saves& operator=(const job_saves&) = delete;
  ~job_saves() {
    if (!watcher_.joinable()) return;
    ending_ = true;
    wake_.notify_one();
    watcher_.join();
  }

  /// Whether saves are written. With a `fallback_out` that takes `activate`.
  bool active() const { return active_; }
  void activate() { active_ = true; }

  bool has_saved(i64 done) const { return saved_ == done; }

  /// Whether an earlier save is being kept, in case a step from the latest one fails.
  bool has_fallback() const { return on_trial_ && before_; }

  /// Throws unless the weights are finite, also where there is no folder to save them in.
  void save(i64 done) {
    require_finite(done);
    if (!active_) return;
    const std::scoped_lock lock(mutex_);
    snapshot_step_.reset();
    // Saving a step again mends an adapter that a kill has left one save ahead of its state.
    if (saved_ != done && !std::exchange(on_trial_, true))
      before_ = saved_ && early_ > saved_ ? early_ : saved_;
    const auto write = writer_for(job_.notes_after(done));
    step_.saving([&] {
      if (save_folder* folder = job_.folder())
        on_trial_ ? folder->save_on_trial(write) : folder->save(write);
    });
    saved_ = done;
  }

  /// Copies this step's save into the first rank's memory. From there a thread writes it as soon as
  /// a signal comes, while the devices are busy with the next step.
  void take_snapshot(i64 done) {
    if (!step_.all_finite()) return;
    const std::scoped_lock lock(mutex_);
    snapshot_step_.reset();
    step_.saving([&] {
      if (job_.launch.rank != 0) return;
      const scoped_value capture(captured_files(), &snapshot_);
      write_trained({}, job_.notes_after(done));
      snapshot_step_ = done;
      if (!watcher_.joinable()) watcher_ = std::thread([this] { watch(); });
    });
  }

  /// A step from the latest save has been finite.
  void confirm() {
    const std::scoped_lock lock(mutex_);
    const bool early = std::exchange(early_on_trial_, false);
    if ((std::exchange(on_trial_, false) || early) && job_.saves) job_.saves->confirm();
  }

  /// A step from the weights after `done` steps has not been finite.
  void give_up(i64 done) {
    const std::scoped_lock lock(mutex_);
    snapshot_step_.reset();
    if (std::exchange(early_on_trial_, false) && job_.saves && saved_ != done) {
      if (early_ == done) job_.saves->fall_back();
      job_.saves->confirm();
    }
    if (!on_trial_ || saved_ != done) return rescue(done);
    on_trial_ = false;
    saved_ = before_;
    if (!job_.saves || !job_.saves->fall_back()) return;
    const std::filesystem::path& out = job_.options.out;
    job_.say("the save of step ", done, " is now in ", out / failed_folder, "; ", out, " has ",
             saved_ ? text("that of step ", *saved_, " again\n") : "no earlier one\n");
  }

  /// The weights may be what has made a step fail, so they do not replace the last save.
  void rescue(i64 done) {
    if (!active_ || (job_.launch.rank != 0 && !step_.is_sharded()) || done == saved_.value_or(0))
      return;
    const std::filesystem::path apart = job_.options.out / failed_folder;
    try {
      step_.zero_grad();
      if (!step_.all_finite()) throw not_finite("the weights are not finite");
      step_.saving([&] {
        if (job_.launch.rank != 0) return;
        save_folder(apart, {.name = job_.options.names.out, .output = job_.output()})
            .save(writer_for(job_.notes_after(done)));
      });
      job_.say("saved step ", done, " in ", apart, "\n");
    } catch (const std::exception& error) {
      job_.say("step ", done, " could not be saved: ", error.what(), "\n");
    }
  }

  /// For a run that ends with an error.
  void say_what_is_saved() const {
    if (saved_) job_.say("the save in ", job_.options.out, " is that of step ", *saved_, "\n");
  }

  void keep_if_best(i64 done, double loss) {
    // Weights that are not finite end the run at the next step or save, on all ranks.
    if (!job_.options.keep_best || !job_.saving() || !step_.all_finite()) return;
    step_.saving([&] {
      if (!job_.best || !(loss < job_.best_loss)) return;
      auto notes = job_.notes_after(done);
      notes["eval_loss"] = nlohmann::json(loss).dump();
      notes["eval_data"] = job_.evaluation_note;
      notes["eval_contents"] = job_.evaluation_contents;
      job_.best->save(writer_for(notes));
      job_.best_loss = loss;
      job_.say("that is the best so far; saved step ", done, " in ", job_.best->path(), "\n");
    });
  }

 private:
  void require_finite(i64 done) const {
    if (step_.all_finite()) return;
    throw not_finite(text("the weights after step ", done, " are not finite, and were not saved; ",
                          job_.remedy()));
  }

  void write_trained(const std::filesystem::path& folder,
                     const training_state::notes_type& notes) const {
    const parameter_list& parameters = step_.parameters();
    if (job_.model.lora)
      save_adapter(folder, parameters, job_.weights, job_.model, job_.options.base_model);
    else
      save_checkpoint(folder, parameters, job_.weights, {});
    for (const auto& [name, contents] : job_.companions) write_text(folder / name, contents);
    if (job_.reference) job_.reference->save(folder / reference_file);
    step_.save(folder / training_state_file, notes);
  }

  save_folder::writer writer_for(training_state::notes_type notes) const {
    return [this, notes = std::move(notes)](const std::filesystem::path& folder) {
      write_trained(folder, notes);
    };
  }

  /// A signal handler cannot wake a thread, so this polls.
  void watch() {
    std::unique_lock lock(mutex_);
    while (!ending_) {
      if (stop_signals::received() != 0 && snapshot_step_ && !job_.is_brief()) save_snapshot();
      wake_.wait_for(lock, std::chrono::milliseconds(20));
    }
  }

  void save_snapshot() {
    const i64 done = std::exchange(snapshot_step_, std::nullopt).value_or(0);
    try {
      job_.folder()->save_on_trial([&](const std::filesystem::path& folder) {
        for (const auto& [name, contents] : snapshot_) write_text(folder / name, contents);
      });
    } catch (const std::exception&) {
      return;  // the save at the end of the step meets the same, and reports it
    }
    early_ = done;
    early_on_trial_ = true;
    // Only the standard streams may be shared among threads.
    if (job_.output() == &std::cout) {
      job_.say("\nsaved step ", done, " in ", job_.options.out,
               "; finishing the next one, unless you press Ctrl-C again\n");
    }
  }

  job_state& job_;
  stepper& step_;
  bool active_;
  bool on_trial_;              ///< no step from the latest save has been finite yet
  std::optional<i64> before_;  ///< the step of the save before the one on trial
  std::optional<i64> saved_;   ///< the step of the latest save

  // Only the first rank uses these, so no collective may depend on them.
  std::mutex mutex_;  ///< for the save folder and for what follows
  file_contents snapshot_;
  std::optional<i64> snapshot_step_;  ///< if the snapshot is newer than the latest save
  std::optional<i64> early_;          ///< the step of the latest snapshot that has been saved
  bool early_on_trial_ = false;
  std::atomic<bool> ending_ = false;
  std::condition_variable wake_;
  std::thread watcher_;
};

}  // namespace berth::detail
