// The training loop.
#include <berth/models/llama_save.hpp>
#include <berth/optim/clip.hpp>
#include <berth/parallel/communicator.hpp>
#include <berth/parallel/gradient_reducer.hpp>
#include <berth/tensor/host.hpp>

#include <atomic>
#include <csignal>

#include "display.hpp"
#include "job.hpp"
#include "step_log.hpp"

namespace finetune {
namespace {

using namespace berth;

std::atomic<int> stop_signal = 0;
std::atomic<std::time_t> stop_time = 0;

/// The run stops after its step, and saves. A launcher may repeat the signal at once; a person who
/// repeats it later does not want to wait.
void ask_to_stop(int signal) {
  const std::time_t now = std::time(nullptr);
  if (stop_signal.exchange(signal) == 0)
    stop_time = now;
  else if (signal == SIGINT && now > stop_time + 1)
    std::_Exit(128 + signal);
}

/// Every rank throws it at the same step.
struct not_finite : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct step_result {
  double loss = 0, norm = 0;
  std::int64_t counted = 0, tokens = 0;
  int stop = 0;  ///< the signal that any rank has had
};

template <class D>
class trainer {
 public:
  trainer(job& work, const loaded_model<D>& model)
      : work_(work),
        model_(model),
        asked_(work.asked),
        reducer_(model.parameters),
        optimizer_(model.parameters, {.weight_decay = asked_.weight_decay}),
        trace_(!asked_.trace.empty()),
        done_(work.first_step),
        saved_(done_) {
    if (work.resumed) work.resumed->restore(optimizer_, scaler_);
    require_same_job_on_all_ranks();
    if (!asked_.log.empty() && ranks_.rank() == 0)
      log_.emplace(asked_.log, done_, work.saves && work.saves->has_earlier());
  }

  int run() {
    const std::int64_t total = work_.schedule.total_steps;
    announce(total);
    std::signal(SIGINT, ask_to_stop);
    std::signal(SIGTERM, ask_to_stop);
    if (std::signal(SIGHUP, ask_to_stop) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // under nohup

    step_display display(done_, total);
    const auto due = [&](std::int64_t every) { return every > 0 && done_ % every == 0; };
    int stop = 0;
    if (done_ >= total && work_.evaluation) evaluate(display);
    while (done_ < total && stop == 0) {
      const step_result result = step_or_rescue();
      stop = result.stop;
      nlohmann::ordered_json entry{{"step", done_},
                                   {"loss", result.loss},
                                   {"grad_norm", result.norm},
                                   {"tokens", result.counted}};
      if (ranks_.rank() == 0) display.show(result.loss, result.tokens, peaks());
      if (!std::isfinite(result.norm)) {
        display.end_line();
        work_.out() << "step " << done_ << " overflowed f16 and was skipped; the loss scale is now "
                    << to_scalar(scaler_.scale) << '\n';
      }
      try {
        if (work_.evaluation && stop == 0 && (done_ == total || due(asked_.eval_every)))
          entry["eval_loss"] = evaluate(display);
        if (log_) log_->write(entry);
      } catch (const std::exception&) {
        save();  // the steps so far are sound
        throw;
      }
      if (due(asked_.save_every) && done_ < total && stop == 0) save();
    }
    display.end_line();
    save();
    display.draw_curve();
    report(stop);
    ranks_.barrier();  // a launcher ends every rank when the first has left
    return stop == 0 ? 0 : 128 + stop;
  }

 private:
  void announce(std::int64_t total) {
    if (done_ > 0 && done_ >= total) {
      work_.out() << "the run has its " << total << " steps already; raise --steps to go on\n";
      return;
    }
    std::int64_t trained = 0;
    for (const parameter& each : model_.parameters) trained += each.shape().elements();
    work_.out() << "training " << trained << " parameters for " << total << " steps; a step is "
                << asked_.batch << " rows, as " << work_.micro_batches
                << (work_.micro_batches == 1 ? " micro-batch" : " micro-batches")
                << (ranks_.size() > 1 ? " on each of " + std::to_string(ranks_.size()) + " ranks\n"
                                      : "\n")
                << std::flush;
  }

  /// This rank's share of `step`, each part dividing its loss by `n_items`.
  std::vector<token_batch<D>> micro_batches(const step_rows& step, std::int64_t n_items) const {
    const auto size = static_cast<std::size_t>(ranks_.size());
    const auto groups = deal_rows(step.rows, size * work_.micro_batches);
    const auto divisor = full<std::int64_t, D>({}, n_items);
    std::vector<token_batch<D>> batches;
    for (auto g = static_cast<std::size_t>(ranks_.rank()); g < groups.size() && !groups[g].empty();
         g += size) {
      step_rows own;
      for (const std::size_t row : groups[g]) {
        own.rows.push_back(step.rows[row]);
        if (!step.dropout_seeds.empty()) own.dropout_seeds.push_back(step.dropout_seeds[row]);
      }
      batches.push_back(pack_rows<D>(own.rows, own.dropout_seeds));
      batches.back().n_items = divisor;
      batches.back().loss_scale = loss_scale();
    }
    return batches;
  }

  tensor<float, D> loss_scale() const {
    return model_.type == dtype::f16 ? scaler_.scale : tensor<float, D>{};
  }

  step_result step() {
    const step_rows rows = work_.rows_after(done_);
    step_result result;
    // Every rank has all rows, so the host knows the count over ranks and micro-batches.
    for (const token_row& row : rows.rows) {
      result.counted += row.counted();
      result.tokens += std::ssize(row.ids);
    }
    const auto own_loss = model_.pipeline.train(
        micro_batches(rows, result.counted),
        {.trace = &trace_,
         .around_final_backward = [&](const auto& pass) { reducer_.overlap(pass); }});
    reducer_.finish();
    const auto loss = ranks_.all_reduce(own_loss);
    const auto stop = ranks_.all_reduce(full<std::int64_t, D>({}, stop_signal), collective_op::max);
    const auto norm = clip_grad_norm<D>(model_.parameters, asked_.clip > 0 ? asked_.clip : INFINITY,
                                        loss_scale());
    const auto finite = isfinite(norm);
    optimizer_.set_learning_rate(work_.schedule(done_));
    optimizer_.step(finite);
    ++done_;
    optimizer_.zero_grad();
    if (model_.type == dtype::f16) scaler_.update(finite);

    // The step is queued. Here the host waits for the first time.
    result.loss = to_scalar(loss);
    result.norm = to_scalar(norm);
    result.stop = static_cast<int>(to_scalar(stop));
    trace_.settle();
    if (!std::isfinite(result.loss) || (!std::isfinite(result.norm) && model_.type != dtype::f16)) {
      const std::int64_t failed = done_;
      if (!std::isfinite(result.norm)) --done_;  // the update was skipped
      throw not_finite(std::string(std::isfinite(result.loss) ? "the gradient" : "the loss") +
                       " at step " + std::to_string(failed) +
                       " is not finite; check the weights, or try a lower --lr" +
                       (model_.type == dtype::f16 ? " or another --dtype" : ""));
    }
    return result;
  }

  step_result step_or_rescue() {
    try {
      return step();
    } catch (const not_finite&) {
      rescue();
      ranks_.barrier();  // the first rank to leave ends the one that saves
      throw;
    } catch (const std::exception&) {
      rescue();
      throw;
    }
  }

  /// The weights may be what made the step fail, so they do not replace the last save.
  void rescue() {
    if (!work_.saves || done_ == saved_) return;
    const fs::path apart = fs::path(asked_.out) / rescue_folder;
    try {
      optimizer_.zero_grad();
      save_folder(apart, false).save([&](const fs::path& folder) { write_save(folder); });
      work_.out() << "\nsaved step " << done_ << " in " << apart.string() << '\n' << std::flush;
    } catch (const std::exception& error) {
      work_.out() << "\nstep " << done_ << " could not be saved: " << error.what() << '\n'
                  << std::flush;
    }
  }

  double evaluate(step_display& display) {
    double sum = 0;
    std::int64_t counted = 0;
    for (const std::vector<token_row>& rows : work_.evaluation_batches()) {
      for (const token_row& row : rows) counted += row.counted();
      auto own = zeros<float, D>({});
      for (const auto& loss : model_.pipeline.forward(micro_batches({rows, {}}, 1))) own += loss;
      sum += to_scalar(ranks_.all_reduce(own));
    }
    const double mean = sum / static_cast<double>(std::max<std::int64_t>(counted, 1));
    display.end_line();
    work_.out() << "evaluation loss after step " << done_ << ": " << fixed(mean, 4) << '\n';
    return mean;
  }

  void write_save(const fs::path& folder) const {
    if (work_.model.lora)
      save_adapter(folder, model_.parameters, *work_.model.lora, asked_.model);
    else
      save_checkpoint(folder, model_.parameters, work_.weights);
    training_state::save(folder / state_file, optimizer_, scaler_, work_.notes(done_));
  }

  void save() {
    if (work_.saves) work_.saves->save([&](const fs::path& folder) { write_save(folder); });
    saved_ = done_;
  }

  /// Ranks on other machines may see other files under the same names.
  void require_same_job_on_all_ranks() const {
    if (ranks_.size() == 1) return;
    std::string job = to_string(model_.type);
    for (const auto& [key, value] : work_.notes(done_)) job += " " + value;
    const auto mine = from_vector<std::int64_t, D>(
        {work_.schedule.total_steps, static_cast<std::int64_t>(std::hash<std::string>()(job) / 2)});
    const auto most = ranks_.all_reduce(mine, collective_op::max);
    if (to_vector(most) == to_vector(ranks_.all_reduce(mine, collective_op::min))) return;
    throw usage_error(
        "the ranks differ in their data, model, save, flags or default --dtype; every rank must "
        "see the same files");
  }

  std::vector<std::size_t> peaks() const {
    std::vector<std::size_t> bytes;
    bytes.reserve(model_.memory.size());
    for (const auto usage : model_.memory) bytes.push_back(usage().peak);
    return bytes;
  }

  void report(int stop) {
    std::ostream& out = work_.out();
    for (const device_share& share : trace_.busy_shares())
      out << share.device << " was busy " << fixed(100 * share.busy, 0) << "% of the time\n";
    if (stop != 0)
      out << "stopped after step " << done_
          << (work_.saves ? "; --resume continues from there\n" : "\n");
    if (work_.saves)
      out << "saved step " << done_ << " in " << asked_.out << '\n';
    else if (!asked_.model.empty())
      out << "nothing was saved, since there is no --out\n";
    out << std::flush;
    if (!asked_.trace.empty() && ranks_.rank() == 0) trace_.save(asked_.trace);
  }

  job& work_;
  const loaded_model<D>& model_;
  const settings& asked_;
  communicator<D> ranks_;
  gradient_reducer reducer_;
  adamw optimizer_;
  loss_scaler<D> scaler_;
  trace trace_;
  std::optional<step_log> log_;
  std::int64_t done_;   ///< the steps whose updates the weights have
  std::int64_t saved_;  ///< those of them that --out has
};

}  // namespace

template <class First>
int train(job& work, const loaded_model<First>& model) {
  return trainer<First>(work, model).run();
}

template int train(job&, const loaded_model<berth::cpu<0>>&);
template int train(job&, const loaded_model<berth::gpu<0>>&);

}  // namespace finetune
