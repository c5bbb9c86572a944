// When a run's weights are saved, where, and what becomes of a save from which a step fails.
#pragma once

#include <berth/base/detail/not_finite.hpp>
#include <berth/train/detail/job_state.hpp>
#include <berth/train/detail/stepper.hpp>

namespace berth::detail {

/// All ranks call this alike and know the same of the saves, though only the first writes them.
class job_saves {
 public:
  job_saves(job_state& job, stepper& step)
      : job_(job),
        step_(step),
        on_trial_(job.resumed_on_trial),
        before_(job.previous ? std::optional(step_in(*job.previous)) : std::nullopt) {
    if (job.resumed) saved_ = job.first_step;
  }

  /// Whether an earlier save is being kept, in case a step from the latest one fails.
  bool has_fallback() const { return on_trial_ && before_; }

  /// Throws unless the weights are finite, also where there is no folder to save them in.
  void save(i64 done) {
    require_finite(done);
    if (!job_.saving()) return;
    // Saving a step again mends an adapter that a kill has left one save ahead of its state.
    if (saved_ != done && !std::exchange(on_trial_, true)) before_ = saved_;
    const auto write = writer_for(job_.notes_after(done));
    step_.saving([&] {
      if (job_.saves) on_trial_ ? job_.saves->save_on_trial(write) : job_.saves->save(write);
    });
    saved_ = done;
  }

  /// A step from the latest save has been finite.
  void confirm() {
    if (std::exchange(on_trial_, false) && job_.saves) job_.saves->confirm();
  }

  /// A step from the weights after `done` steps has not been finite.
  void give_up(i64 done) {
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
    if (!job_.saving() || (!job_.saves && !step_.is_sharded()) || done == saved_.value_or(0))
      return;
    const std::filesystem::path apart = job_.options.out / failed_folder;
    try {
      step_.zero_grad();
      if (!step_.all_finite()) throw not_finite("the weights are not finite");
      step_.saving([&] {
        if (!job_.saves) return;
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

  save_folder::writer writer_for(training_state::notes_type notes) const {
    return [this, notes = std::move(notes)](const std::filesystem::path& folder) {
      const parameter_list& parameters = step_.parameters();
      if (job_.model.lora)
        save_adapter(folder, parameters, job_.weights, job_.model, job_.options.base_model);
      else
        save_checkpoint(folder, parameters, job_.weights, job_.companions);
      step_.save(folder / training_state_file, notes);
    };
  }

  job_state& job_;
  stepper& step_;
  bool on_trial_;              ///< no step from the latest save has been finite yet
  std::optional<i64> before_;  ///< the step of the save before the one on trial
  std::optional<i64> saved_;   ///< the step of the latest save
};

}  // namespace berth::detail
