// Writing a run's checkpoints, and falling back from one on which a step fails.
#pragma once

#include <berth/base/error.hpp>
#include <berth/train/detail/job_state.hpp>
#include <berth/train/detail/stop_signals.hpp>
#include <berth/train/step.hpp>

#include <condition_variable>
#include <mutex>
#include <thread>

namespace berth::detail {

/// With the other ranks' shards.
inline i64 trained_elements(const parameter_list& parameters) {
  i64 sum = 0;
  for (const parameter& each : parameters) {
    const node& leaf = *access::of(each).origin;
    sum += (is_rank_shard(leaf) ? leaf.part->whole : each.shape()).elements();
  }
  return sum;
}

/// A snapshot is a checkpoint in host memory, which a signal can save at once. Snapshots may take
/// 2% of the steps' time, and 1 GiB of host memory.
class snapshot_budget {
 public:
  explicit snapshot_budget(const parameter_list& parameters) {
    // The result, the float32 weights, two moments, and any reference policy.
    bytes_ = 20 * static_cast<double>(trained_elements(parameters));
  }

  /// Counts a step, and tells whether to take a snapshot after it. A short step needs none.
  bool allows_after(double step_seconds) {
    constexpr double short_step = 0.5, share = 0.02, bytes_per_second = 4e9;
    seconds_left_ += share * step_seconds;
    return step_seconds > short_step && bytes_ <= 0x1p30 &&
           bytes_ / bytes_per_second <= seconds_left_;
  }

  void spend(double seconds) { seconds_left_ -= seconds; }

 private:
  double bytes_ = 0, seconds_left_ = 0;
};

/// A new checkpoint is unconfirmed until a step from it is finite. All ranks make the same calls
/// and track the same state, but only rank 0 writes.
class checkpointer {
 public:
  checkpointer(job_state& job, stepper& step)
      : job_(job),
        step_(step),
        active_(job.saving() && !job.falls_back),
        unconfirmed_(job.resumed_unconfirmed),
        before_(job.previous ? std::optional(step_in(*job.previous)) : std::nullopt) {
    if (job.resumed) saved_ = job.first_step;
    if (job.reference) step.more_shards = job.reference->entries();
  }
  checkpointer(const checkpointer&) = delete;
  checkpointer& operator=(const checkpointer&) = delete;
  ~checkpointer() {
    if (!watcher_.joinable()) return;
    ending_ = true;
    wake_.notify_one();
    watcher_.join();
  }

  /// Whether checkpoints are written. With a `fallback_out`, that starts at `activate`.
  bool active() const { return active_; }
  void activate() { active_ = true; }

  bool has_saved(i64 done) const { return saved_ == done; }

  /// Whether an earlier checkpoint is being kept, in case a step from the latest one fails.
  bool has_fallback() const { return unconfirmed_ && before_; }

  /// Throws unless the weights are finite, also where there is no folder to save them in.
  void save(i64 done) {
    job_.say();
    require_finite(done);
    if (!active_) return;
    const std::scoped_lock lock(mutex_);
    snapshot_step_.reset();
    // Saving a step again repairs an adapter that a kill has left newer than its state.
    if (saved_ != done && !std::exchange(unconfirmed_, true))
      before_ = saved_ && early_ > saved_ ? early_ : saved_;
    const auto write = writer_for(job_.metadata_after(done));
    step_.saving([&] {
      if (save_folder* folder = job_.folder())
        unconfirmed_ ? folder->save_on_trial(write) : folder->save(write);
    });
    saved_ = done;
  }

  /// Copies this step's checkpoint into rank 0's memory. From there a thread writes it as soon as
  /// a signal comes, while the devices are busy with the next step.
  void take_snapshot(i64 done) {
    if (!step_.all_finite()) return;
    const std::scoped_lock lock(mutex_);
    snapshot_step_.reset();
    step_.saving([&] {
      if (job_.launch.rank != 0) return;
      const scoped_value capture(captured_files(), &snapshot_);
      write_trained({}, job_.metadata_after(done));
      snapshot_step_ = done;
      if (!watcher_.joinable()) watcher_ = std::thread([this] { watch(); });
    });
  }

  /// A step from the latest checkpoint has been finite.
  void confirm() {
    const std::scoped_lock lock(mutex_);
    const bool early = std::exchange(early_unconfirmed_, false);
    if ((std::exchange(unconfirmed_, false) || early) && job_.saves) job_.saves->confirm();
  }

  /// A step from the weights after `done` steps has not been finite.
  void give_up(i64 done) {
    job_.say();
    const std::scoped_lock lock(mutex_);
    snapshot_step_.reset();
    if (std::exchange(early_unconfirmed_, false) && job_.saves && saved_ != done) {
      if (early_ == done) job_.saves->fall_back();
      job_.saves->confirm();
    }
    if (!unconfirmed_ || saved_ != done) return rescue(done);
    unconfirmed_ = false;
    saved_ = before_;
    if (!job_.saves || !job_.saves->fall_back()) return;
    const std::filesystem::path& out = job_.options.out;
    job_.say("the checkpoint of step ", done, " is now in ", out / failed_folder, "; ", out,
             " has ", saved_ ? text("that of step ", *saved_, " again\n") : "no earlier one\n");
  }

  /// Saves into `failed/`, since these weights may be what has made a step fail.
  void rescue(i64 done) {
    job_.say();
    if (!active_ || (job_.launch.rank != 0 && !step_.is_sharded()) || done == saved_.value_or(0))
      return;
    const std::filesystem::path apart = job_.options.out / failed_folder;
    try {
      step_.zero_grad();
      if (!step_.all_finite()) throw not_finite("the weights are not finite");
      step_.saving([&] {
        if (job_.launch.rank != 0) return;
        save_folder(apart, {.name = job_.options.names.out, .output = job_.output()})
            .save(writer_for(job_.metadata_after(done)));
      });
      job_.say("saved step ", done, " in ", apart, "\n");
    } catch (const std::exception& error) {
      job_.say("step ", done, " could not be saved: ", error.what(), "\n");
    }
  }

  /// For a run that ends with an error.
  void say_what_is_saved() const {
    if (saved_)
      job_.say("the checkpoint in ", job_.options.out, " is that of step ", *saved_, "\n");
  }

  void keep_if_best(i64 done, double loss) {
    // Weights that are not finite end the run at the next step or save, on all ranks.
    if (!job_.options.keep_best || !job_.saving() || !step_.all_finite()) return;
    step_.saving([&] {
      if (!job_.best || !(loss < job_.best_loss)) return;
      auto metadata = job_.metadata_after(done);
      metadata["eval_loss"] = nlohmann::json(loss).dump();
      metadata["eval_data"] = job_.evaluation_hash;
      metadata["eval_contents"] = job_.evaluation_contents;
      job_.best->save(writer_for(metadata));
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
                     const training_state::notes_type& metadata) const {
    const parameter_list& parameters = step_.parameters();
    if (job_.model.lora)
      save_adapter(folder, parameters, job_.weights, job_.model, job_.options.base_model);
    else
      save_checkpoint(folder, parameters, job_.weights, {});
    for (const auto& [name, contents] : job_.companions) write_text(folder / name, contents);
    if (job_.reference) job_.reference->save(folder / reference_file);
    step_.save(folder / training_state_file, metadata);
  }

  save_folder::writer writer_for(training_state::notes_type metadata) const {
    return [this, metadata = std::move(metadata)](const std::filesystem::path& folder) {
      write_trained(folder, metadata);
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
      return;  // the checkpoint at the end of the step meets the same error, and reports it
    }
    early_ = done;
    early_unconfirmed_ = true;
    // Only the standard streams may be shared among threads.
    if (job_.output() == &std::cout) {
      std::cout << text("\nsaved step ", done, " in ", job_.options.out,
                        "; finishing the next one, unless you press Ctrl-C again\n")
                << std::flush;
    }
  }

  job_state& job_;
  stepper& step_;
  bool active_;
  bool unconfirmed_;           ///< no step from the latest checkpoint has been finite yet
  std::optional<i64> before_;  ///< the step of the checkpoint before the unconfirmed one
  std::optional<i64> saved_;   ///< the step of the latest checkpoint

  // Only rank 0 uses these, so no collective may depend on them.
  std::mutex mutex_;  ///< for the checkpoint folder and for what follows
  file_contents snapshot_;
  std::optional<i64> snapshot_step_;  ///< if the snapshot is newer than the latest checkpoint
  std::optional<i64> early_;          ///< the step of the latest snapshot that has been saved
  bool early_unconfirmed_ = false;
  std::atomic<bool> ending_ = false;
  std::condition_variable wake_;
  std::thread watcher_;
};

}  // namespace berth::detail
