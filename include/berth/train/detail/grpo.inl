// Checking, planning and starting a run of GRPO.
#pragma once

#include <berth/train/detail/grpo_plan.hpp>
#include <berth/train/detail/grpo_task.hpp>
#include <berth/train/grpo.hpp>

namespace berth {
namespace detail {

inline void check_prompt_rows(const token_dataset& rows, const decoder_config& model,
                              const generation_options& options) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (!rows[i].document_starts.empty())
      fail<file_error>(rows.origin(i), ": the row packs several documents, but a prompt is one");
    if (!rows[i].images.empty())
      fail<file_error>(rows.origin(i), ": the prompt has images, but GRPO samples only from text");
    const std::string problem = problem_with_prompt(std::ssize(rows[i].ids), model, options);
    if (!problem.empty()) fail<file_error>(rows.origin(i), ": ", problem);
  }
}

inline grpo_options checked_grpo(grpo_options grpo, const training_options& options) {
  const generation_options& drawn = grpo.generation;
  check_generation(drawn);
  require(drawn.samples >= 2 && drawn.sampling.temperature > 0 && drawn.new_tokens >= 1,
          "GRPO compares completions, so it needs at least 2 samples of a prompt, 1 new token, and "
          "a temperature above 0");
  require(!drawn.penalizes(),
          "GRPO must sample from the policy that it trains, so it takes no repetition penalty, "
          "banned tokens or min_new_tokens; take only stop_tokens_of from the model");
  require(grpo.beta >= 0 && std::isfinite(grpo.beta), "GRPO's beta is ", grpo.beta,
          ", but must be at least 0");
  require(options.batch.rows_an_example == 1 && options.mean == mean_over::tokens,
          "grpo_job: an example is one prompt, and the loss is the mean over all new tokens");
  return grpo;
}

/// With the settings that make it another run.
inline training_options with_notes(training_options options, const grpo_options& grpo) {
  const generation_options& drawn = grpo.generation;
  options.settings[sampling_key] =
      text("of ", drawn.samples, " samples of ", drawn.new_tokens, " new tokens (temperature ",
           drawn.sampling.temperature, ", top-k ", drawn.sampling.top_k, ", top-p ",
           drawn.sampling.top_p, ", seed ", drawn.seed, ", stop tokens ",
           nlohmann::json(drawn.stop_tokens).dump(), ")");
  options.settings["beta"] = text(grpo.beta);
  options.keep_reference = grpo.beta != 0;
  return options;
}

}  // namespace detail

BERTH_OUT_OF_LINE grpo_job::grpo_job(const model_weights& weights, const decoder_options& model,
                                     token_dataset prompts, grpo_options grpo,
                                     training_options options,
                                     std::optional<token_dataset> evaluation)
    : grpo_(detail::checked_grpo(std::move(grpo), options)),
      job_(weights, model, std::move(prompts), detail::with_notes(std::move(options), grpo_),
           std::move(evaluation)) {
  const detail::job_state& job = detail::access::of(job_);
  detail::check_prompt_rows(job.data, weights.config(), grpo_.generation);
  if (job.evaluation)
    detail::check_prompt_rows(*job.evaluation, weights.config(), grpo_.generation);
}

BERTH_OUT_OF_LINE const decoder_options& grpo_job::plan_on(
    const std::vector<detail::device*>& places, dtype type) {
  using namespace detail;
  require(!places.empty(), "grpo_job: a plan needs at least one device");
  job_state& job = access::of(job_);
  const grpo_plan step(job, grpo_.generation);
  job.micro_batches = static_cast<std::size_t>(step.micro_batches(std::ssize(places)));
  job.attention = step.largest_micro_batch();
  try {
    return plan_job(job, places, type, step.costs(type, places[0]->id().kind, places.size()));
  } catch (const out_of_memory& error) {
    throw out_of_memory(text(error.what(), "; ", step.basis()));
  }
}

BERTH_OUT_OF_LINE int grpo_job::run_on(const std::shared_ptr<const detail::decoder_core>& model,
                                       dtype type, std::span<const detail::stage_site> sites,
                                       const reward_function& reward) {
  using namespace detail;
  require(reward != nullptr, "grpo_job: there is no reward function");
  job_state& job = access::of(job_);
  const grpo_task task(job, model, sites, grpo_, reward);
  return run_job(job, model->parameters, type,
                 {.home = &sites.front().place(),
                  .work_on = [&](const batch_rows& rows) { return task.work_on(rows); },
                  .evaluate = [&] { return task.evaluate(); },
                  .examples = text("prompts with ", grpo_.generation.samples, " samples each"),
                  .rewarded = true});
}

}  // namespace berth
