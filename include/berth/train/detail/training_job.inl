// Planning a job, and starting it.
#pragma once

#include <berth/train/detail/agreement.hpp>
#include <berth/train/detail/given_rows.hpp>
#include <berth/train/detail/job_loop.hpp>
#include <berth/train/detail/workload.hpp>
#include <berth/train/training_job.hpp>

namespace berth {
namespace detail {

BERTH_OUT_OF_LINE const decoder_options& plan_job(job_state& job,
                                                  const std::vector<device*>& places, dtype type,
                                                  model_cost costs) {
  const training_options& options = job.options;
  if (job.copies_reference) {
    const auto add_copy = [](part_cost& part) { part.weights += part.gradients; };
    std::ranges::for_each(costs.blocks, add_copy);
    add_copy(costs.embedding);
    add_copy(costs.head);
    if (costs.tower) add_copy(*costs.tower);
  }
  job.type = type;
  if (job.resumed) {
    job.say(compare_notes(*job.resumed,
                          {{"dtype", to_string(type), options.names.type, on_change::report, true}},
                          options.names));
  }
  const auto devices = agree_on_devices(places, options.memory_limits, options.names.devices);
  const split_plan chosen = plan_split(costs, devices, options.split);
  job.say("the plan, in ", type, ":\n", chosen);
  job.model.blocks = chosen.blocks();
  for (std::size_t d = 0; d < places.size() && !options.memory_limits.empty(); ++d)
    places[d]->set_limit(devices[d].limit);
  job.places = places;
  return job.model;
}

/// Before any save is restored into the parameters.
inline std::optional<reference_policy> reference_for(const job_state& job,
                                                     const parameter_list& parameters) {
  if (!job.options.keep_reference) return {};
  if (!job.copies_reference) return reference_policy();
  if (!job.resumed) return reference_policy(parameters);
  const safetensors_file saved(job.options.out / reference_file);
  return reference_policy(parameters, &saved);
}

BERTH_OUT_OF_LINE int run_job(job_state& job, const parameter_list& parameters, dtype type,
                              const job_task& task) {
  require(!job.places.empty() && job.places[0] == task.home && job.type == type,
          "training_job: there is no plan for a model in ", type, " that starts on ",
          task.home->name(), "; call plan with its devices and its type");
  require(!job.begun, "training_job: it has run already; make another, with resume");
  job.check_contents();
  std::string all =
      text(job.schedule.total_steps, " ", job.resumed_on_trial, " ", job.previous.has_value(), " ",
           job.saving(), " ", job.options.shard_optimizer, " ", job.options.keep_best, " ",
           job.falls_back);
  for (const auto& [key, value] : job.notes_after(job.first_step)) all += " " + value;
  require(all_ranks_have(*task.home, all),
          "the ranks differ in their data, model, save, settings or compute type; every rank must "
          "see the same files");
  const scoped_value bounds(pass_context::current().attention, job.attention);
  const scoped_value reference(job.reference, reference_for(job, parameters));
  if (!job.options.only_evaluate) return job_loop(job, parameters, task).run();

  step_log log(job);
  const double mean = task.evaluate().value_or(NAN);
  job.say("evaluation ", task.measure(), ": ", fixed(mean, 4), "\n");
  log.write({{"step", 0}, {"eval_" + task.measure(), mean}});
  ranks_of(*task.home).barrier(*task.home);
  if (!std::isfinite(mean))
    throw not_finite(
        text("the evaluation loss is not finite; check the weights",
             type == dtype::f16 ? ", or use bf16 or f32, as they may overflow f16" : ""));
  return 0;
}

}  // namespace detail

BERTH_OUT_OF_LINE training_job::training_job(const model_weights& weights,
                                             const decoder_options& model, token_dataset data,
                                             training_options options,
                                             std::optional<token_dataset> evaluation)
    : state_(std::make_shared<detail::job_state>(weights, model, std::move(data),
                                                 std::move(options), std::move(evaluation))) {}

BERTH_OUT_OF_LINE void training_job::with_reference(const std::function<void()>& work) const {
  const auto& reference = state_->reference;
  if (!reference) detail::fail("with_reference: the job must be running, and have keep_reference");
  reference->during(work);
}

BERTH_OUT_OF_LINE const token_dataset& training_job::data() const { return state_->data; }

BERTH_OUT_OF_LINE std::size_t training_job::micro_batches() const { return state_->micro_batches; }

BERTH_OUT_OF_LINE std::int64_t training_job::examples_a_rank() const {
  return state_->examples_a_rank();
}

BERTH_OUT_OF_LINE decoder_workload training_job::workload(dtype type, device_kind kind,
                                                          std::size_t micro_batches,
                                                          std::size_t max_length) {
  const decoder_workload least{.type = type,
                               .kind = kind,
                               .micro_batches = micro_batches,
                               .tokens = 1,
                               .optimizer_shards = state_->optimizer_shards()};
  return detail::workload_search(*state_, least, max_length).run();
}

BERTH_OUT_OF_LINE const decoder_options& training_job::plan_on(
    const std::vector<detail::device*>& places, dtype type) {
  using namespace detail;
  job_state& job = *state_;
  require(!places.empty(), "training_job: a plan needs at least one device");
  job.micro_batches = micro_batches_for(job, std::ssize(places));
  decoder_options costed = job.model;
  // Forward passes keep no block's activations, so recomputing is the closer bound.
  costed.recompute = costed.recompute || job.options.only_evaluate;
  const decoder_workload work = workload(type, places[0]->id().kind, job.micro_batches);
  job.attention = {work.longest, work.tokens};
  return plan_job(job, places, type, decoder_costs(job.weights, costed, work));
}

BERTH_OUT_OF_LINE int training_job::run_passes(const parameter_list& parameters, dtype type,
                                               const detail::job_passes& passes) {
  return detail::run_job(*state_, parameters, type, detail::task_on_given_rows(*state_, passes));
}

BERTH_OUT_OF_LINE std::optional<decoder_options> saved_model_options(
    const std::filesystem::path& out) {
  const auto file = out.empty() ? std::nullopt : save_folder::state_in(out);
  if (!file) return {};
  decoder_options options{.lora = detail::lora_in(training_state(*file))};
  options.full = !options.lora;
  return options;
}

}  // namespace berth
