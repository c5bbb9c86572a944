// Distillation's task, and the plan of its teacher.
#pragma once

#include <berth/loss/detail/workspace.hpp>
#include <berth/models/detail/model_ends.hpp>
#include <berth/train/agreement.hpp>
#include <berth/train/detail/log_prob_passes.hpp>
#include <berth/train/detail/memory_plan.hpp>
#include <berth/train/detail/same_vocabulary.hpp>
#include <berth/train/detail/teacher_passes.hpp>
#include <berth/train/distillation.hpp>

namespace berth {
namespace detail {

struct teacher_plan {
  teacher_model model;
  decoder_options options{};
  std::vector<stage_site> sites{};
  std::vector<device*> places{};
  dtype type = dtype::f32;
  attention_bounds bounds{};
};

class distillation_task final : public basic_task {
 public:
  distillation_task(const decoder_handle& student, const teacher_plan& plan,
                    const distillation_options& options)
      : basic_task(student.home(), {}),
        student_(student.core),
        options_(options),
        softcap_(plan.model.weights.config().logit_softcap) {
    const auto teacher =
        decoder_core::load(plan.model.weights, plan.options, plan.type, plan.places);
    teacher_.emplace(teacher, plan.sites, plan.bounds);
    copy_head(*teacher, plan.type);
    const auto operands = [](const void* tokens) {
      const taught_batch& batch = taught(tokens);
      return std::pair(batch.at_head.targets, options_for(batch.at_head));
    };
    const auto finish = [this](const variable& loss, const void*) {
      teacher_->advance(training_);
      return transferred(home(), loss);
    };
    const auto adjust = [this](loss_settings& settings, std::size_t shard, const void* tokens) {
      settings.operation = "linear_divergence";
      const array hidden = moved_to(student_->head[shard].place(), taught(tokens).teacher_hidden);
      settings.teacher =
          teacher_of(hidden, head_from(head_[shard], hidden.type), {}, softcap_, options_);
    };
    const stage_site head{(student_->tied ? student.sites.front() : student.sites.back()).place,
                          nullptr};
    stages_ = student_->with_head(
        student_->with_blocks(student_->with_embedding({}, student.sites), student.sites), head,
        {false, operands, finish, adjust});
  }

  void next_batch(task_batch& batch) override {
    hidden_.clear();
    hidden_ = teacher_->take(batch, student_->head_place());
  }

  void prefetch(const task_batch& batch) override { teacher_->announce(batch); }

  array erased_loss(const task_batch& batch, const array& loss_scale,
                    const pipeline_options& options) override {
    training_ = batch.training;
    std::vector<taught_batch> all;
    {
      const erased_device_scope scope(home());
      for (const any_tokens& each : batch.pack(access::make<float, erased_device>(loss_scale))) {
        const erased_value moved = tokens_on(student_->head_place(), each);
        all.push_back({each, *static_cast<const any_tokens*>(moved.get()), hidden_[all.size()]});
      }
    }
    return total_of(home(), stages_.run(addresses_of(all), options, batch.training));
  }

  metric_list evaluate(const task_batch& batch) override {
    return {loss_metric(batch, erased_loss(batch, {}, {}))};
  }

 private:
  /// The pipeline moves the tokens. The other members are on the head's device.
  struct taught_batch : any_tokens {
    any_tokens at_head;
    array teacher_hidden;
  };

  static const taught_batch& taught(const void* tokens) {
    return static_cast<const taught_batch&>(*static_cast<const any_tokens*>(tokens));
  }

  /// The shards of a split head get the same rows of the teacher's, as plain values.
  void copy_head(const decoder_core& teacher, dtype type) {
    const recording_scope off(false);
    if (!student_->splits_head()) {
      head_ = {teacher.head_on(student_->head_place())};
      return;
    }
    const array whole = teacher.head[0].values(type);
    for (i64 first = 0; const weight_data& shard : student_->head) {
      head_.push_back(
          {moved_to(shard.place(), sliced(whole, 0, first, shard.extents()[0])), nullptr});
      first += shard.extents()[0];
    }
  }

  std::shared_ptr<const decoder_core> student_;
  distillation_options options_;
  float softcap_;
  std::optional<teacher_passes> teacher_;
  std::vector<weight_data> head_;  ///< the teacher's, beside the student's or each of its shards
  stage_list stages_;
  std::vector<array> hidden_;  ///< the teacher's, for each current micro-batch
  bool training_ = true;
};

/// Adds the settings that must match on resuming, and the files that no output may replace.
inline training_options with_teacher_settings(training_options options, const teacher_plan& teacher,
                                              const distillation_options& distillation) {
  check_divergence("distillation", distillation);
  require(options.batch.rows_an_example == 1 && options.mean == mean_over::tokens,
          "distillation_job: an example is one sequence, and the loss is the mean over all tokens");
  options.settings["divergence"] =
      text("beta ", distillation.beta, ", temperature ", distillation.temperature,
           ", cross-entropy share ", distillation.cross_entropy_share);
  std::string& identity = options.settings["teacher"] = "random";
  if (const auto& source = teacher.model.weights.source()) {
    const auto format = source->options().quantize;
    identity = text(source->sample_fingerprint(), format ? text(" in ", to_string(*format)) : "");
    options.inputs.emplace_back("the teacher", source->folder());
    for (const auto& file : source->files()) options.inputs.emplace_back("the teacher", file);
  }
  if (const peft_adapter* adapter = teacher.options.adapter) {
    const input_file file(adapter->folder() / "adapter_model.safetensors");
    identity += text(" with the adapter ", xxh3(0, file.read(0, file.size())));
    options.inputs.emplace_back("the teacher's adapter", adapter->folder());
  }
  return options;
}

inline std::shared_ptr<teacher_plan> checked_teacher(teacher_model given,
                                                     const model_weights& student,
                                                     const decoder_options& options) {
  auto plan = std::make_shared<teacher_plan>(teacher_plan{std::move(given)});
  const teacher_model& teacher = plan->model;
  plan->options =
      teacher.weights.resolve({.adapter = teacher.adapter ? &*teacher.adapter : nullptr});
  require_same_vocabulary(student, student.resolve(options).adapter, teacher.weights,
                          plan->options.adapter);
  return plan;
}

inline void check_taught_rows(const token_dataset& rows, const decoder_config& teacher) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (!rows[i].images.empty())
      fail<file_error>(rows.origin(i),
                       ": the sequence has images, but distillation takes only text");
    if (teacher.context > 0 && rows[i].longest_document() > teacher.context)
      fail<file_error>(rows.origin(i), ": the sequence has ", rows[i].longest_document(),
                       " tokens, but the teacher's context is ", teacher.context, "; shorten it");
  }
}

/// A teacher keeps no activations, has no optimizer, and computes no loss on its own devices.
inline model_cost forward_costs(const teacher_plan& teacher) {
  model_cost all = decoder_costs(teacher.model.weights, teacher.options,
                                 {.type = teacher.type,
                                  .kind = teacher.places[0]->id().kind,
                                  .tokens = teacher.bounds.tokens,
                                  .counted = 1,
                                  .longest = teacher.bounds.longest});
  const auto forward_only = [](part_cost& part) {
    part.scratch += std::exchange(part.activations, 0);
    part.gradients = part.optimizer = 0;
  };
  std::ranges::for_each(all.blocks, forward_only);
  forward_only(all.embedding);
  forward_only(all.head);
  all.head.time = 0;
  return all;
}

/// What the student's head needs of the teacher: its head, a step's hidden states, and its logits.
inline void add_teacher_costs(model_cost& costs, const decoder_workload& work,
                              const teacher_plan& teacher, std::size_t step_bytes) {
  const model_ends ends(teacher.model.weights, teacher.options);
  const std::string& name = ends.tied ? ends.embedding : ends.head;
  const i64 size = size_of(teacher.type), depth = ends.extents[1];
  // Shards differ by less than a quantization block's rows.
  const i64 classes =
      costs.head_shard ? ends.extents[0] / static_cast<i64>(work.devices) + 256 : ends.extents[0];
  const loss_tuning& most = backend_of(work.kind).tuning.loss;
  const i64 rows =
      smaller(work.counted, std::max({most.rows, most.trained_rows, most.trained_f32_rows}));
  const auto plain = static_cast<std::size_t>(classes * depth * size);
  part_cost& head = costs.head_shard ? *costs.head_shard : costs.head;
  head.weights += plain;
  head.scratch +=
      static_cast<std::size_t>(rows * size * (round_up(classes, 64) + round_up(depth, 8)));
  head.time += static_cast<double>(work.counted) * static_cast<double>(classes * depth);
  if (costs.head_shard)
    head.scratch += static_cast<std::size_t>(
        work.tokens * (depth * size + 64 * static_cast<i64>(work.devices + 2)));
  else if (teacher.model.weights.is_quantized(name))
    head.scratch += teacher.model.weights.bytes_on_device(name, teacher.type);
  costs.head.weights += step_bytes;
}

template <template <int> class Tag, int... Ordinals>
std::vector<stage_site> sites_of_tags(std::integer_sequence<int, Ordinals...> /*all*/) {
  return {{&device_for<Tag<Ordinals>>, &fetch_tokens<any_tokens, Tag<Ordinals>>}...};
}

}  // namespace detail

BERTH_OUT_OF_LINE distillation_job::distillation_job(const model_weights& weights,
                                                     const decoder_options& model,
                                                     teacher_model teacher, token_dataset data,
                                                     distillation_options distillation,
                                                     training_options options,
                                                     std::optional<token_dataset> evaluation)
    : options_(distillation),
      teacher_(detail::checked_teacher(std::move(teacher), weights, model)),
      job_(weights, model, std::move(data),
           detail::with_teacher_settings(std::move(options), *teacher_, options_),
           std::move(evaluation)) {
  const detail::job_state& job = detail::access::of(job_);
  detail::check_taught_rows(job.data, teacher_->model.weights.config());
  if (job.evaluation) detail::check_taught_rows(*job.evaluation, teacher_->model.weights.config());
}

BERTH_OUT_OF_LINE void distillation_job::plan_teacher(device_kind kind, int first, int count,
                                                      std::optional<dtype> type) {
  using namespace detail;
  constexpr std::make_integer_sequence<int, 16> tags;
  require(first >= 0 && count >= 1 && count <= 16 - first, "plan_teacher: ", count, " tags from ",
          first, " on are not within the first 16");
  const auto all = kind == device_kind::gpu ? sites_of_tags<gpu>(tags) : sites_of_tags<cpu>(tags);
  std::vector<stage_site> sites(all.begin() + first, all.begin() + first + count);
  dtype usual = kind == device_kind::gpu ? dtype::bf16 : dtype::f32;
  for (const stage_site& each : sites) {
    const gpu_device* own = each.place().as_gpu();
    if (own != nullptr && own->capability() < 80) usual = dtype::f16;
  }
  plan_on(std::move(sites), type.value_or(usual));
}

BERTH_OUT_OF_LINE void distillation_job::plan_on(std::vector<detail::stage_site> sites,
                                                 dtype type) {
  using namespace detail;
  job_state& job = access::of(job_);
  require(!sites.empty() && job.places.empty(),
          "plan_teacher: it needs a device, and comes before the student's plan");
  teacher_plan& teacher = *teacher_;
  teacher.type = type;
  teacher.sites = std::move(sites);
  teacher.places.clear();
  for (const stage_site& each : teacher.sites) teacher.places.push_back(&each.place());
  const decoder_workload step = workload_search(job, {.tokens = 1}, 0).run();
  constexpr i64 enough_for_gemms = 4096;
  teacher.bounds = {step.longest, smaller(step.tokens, larger(step.longest, enough_for_gemms))};
  const auto step_bytes =
      static_cast<std::size_t>(step.tokens * teacher.model.weights.config().hidden * size_of(type));
  model_cost costs = forward_costs(teacher);
  costs.head.weights += 3 * step_bytes;  // of this step, the next, and an evaluation's
  // The teacher's plan need not be the same on all ranks, as it runs no collective.
  const split_plan plan = plan_split(costs, plan_devices_of(teacher.places, {}));
  job.say("the teacher's plan, in ", type, ":\n", plan);
  try {
    teacher.options.blocks = plan.blocks();
  } catch (const out_of_memory& error) {
    throw out_of_memory(
        text("the teacher: ", error.what(), "; quantize it, or give it more devices"));
  }
  job.reserved.clear();
  for (std::size_t d = 0; d < teacher.places.size(); ++d)
    job.reserved.emplace_back(teacher.places[d], plan.devices[d].cost.bytes());
  job.add_task_costs = [own = teacher_, step_bytes](model_cost& all, const decoder_workload& work) {
    add_teacher_costs(all, work, *own, step_bytes);
  };
}

BERTH_OUT_OF_LINE int distillation_job::run(const decoder_handle& student) {
  detail::require(!teacher_->places.empty(), "distillation_job: call plan_teacher first");
  detail::distillation_task task(student, *teacher_, options_);
  return job_.run(student, task);
}

}  // namespace berth
