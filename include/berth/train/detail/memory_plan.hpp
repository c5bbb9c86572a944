// Planning a job that trains on its sequences as they are: its largest micro-batch, and which
// settings would make it fit.
#pragma once

#include <berth/models/costs.hpp>
#include <berth/train/detail/job_state.hpp>

#include <bit>
#include <numeric>

namespace berth::detail {

/// More micro-batches shrink the pipeline bubble, but tiny ones are bound by reading the weights.
inline std::size_t micro_batches_for(const job_state& job, i64 devices) {
  const i64 own = job.examples_per_rank();
  const i64 own_tokens = own * job.data.tokens() / job.batches.examples();
  const i64 parts = devices == 1 ? 1 : std::clamp(own_tokens / 128, devices, 4 * devices);
  return static_cast<std::size_t>(std::min(own, job.options.micro_batches.value_or(parts)));
}

/// Finds the largest micro-batch of any rank in the rest of the run, evaluations included.
class workload_search {
 public:
  workload_search(job_state& job, decoder_workload least, std::size_t max_length)
      : job_(job),
        most_(least),
        max_length_(max_length == 0 ? std::numeric_limits<std::size_t>::max() : max_length),
        parts_(least.micro_batches * static_cast<std::size_t>(job.launch.size)) {}

  decoder_workload run() {
    const i64 first = job_.previous ? step_in(*job_.previous) : job_.first_step;
    const i64 total = job_.schedule.total_steps;
    // The last checkpoint is confirmed by a dry run of the step that would follow.
    const bool tries = job_.resumed || job_.saving();
    if (total - first <= (1 << 18) / job_.options.batch.size) {
      for (i64 done = first; done < total; ++done) meet(job_.batches.after(done));
      if (tries) meet(job_.batches.after(std::max(total, job_.first_step)));
    } else {
      meet_longest_examples();
    }
    if (auto& evaluation = job_.evaluation_batches) {
      for (i64 i = 0; i < evaluation->steps_per_epoch(); ++i) meet(evaluation->after(i));
    }
    return most_;
  }

 private:
  token_row met(const token_row& whole) {
    const token_row row = whole.cut_to(max_length_);
    most_.longest = std::max(most_.longest, std::ssize(row.ids));
    for (const row_image& each : row.images)
      most_.largest_image = std::max(most_.largest_image, each.place.tokens());
    return row;
  }

  void meet(batch_rows step) {
    for (token_row& row : step.rows) row = met(row);
    for (const batch_rows& part : step.share(parts_)) {
      most_.tokens = std::max(most_.tokens, part.tokens());
      most_.counted = std::max(most_.counted, part.counted());
      i64 image_tokens = 0;
      for (const token_row& row : part.rows) image_tokens += row.image_tokens();
      most_.image_tokens = std::max(most_.image_tokens, image_tokens);
    }
  }

  /// For too many steps to go through. Each example goes to the lightest part, so no part exceeds
  /// the mean by more than an example, and no step exceeds that of the longest examples.
  void meet_longest_examples() {
    const batch_options& batch = job_.options.batch;
    std::vector<std::size_t> lengths(static_cast<std::size_t>(job_.batches.examples()));
    for (std::size_t i = 0; i < job_.data.size(); ++i)
      lengths[i / static_cast<std::size_t>(batch.rows_an_example)] += met(job_.data[i]).ids.size();
    std::ranges::sort(lengths, std::greater<>());
    lengths.resize(std::min(static_cast<std::size_t>(batch.size), lengths.size()));
    const std::size_t sum = std::accumulate(lengths.begin(), lengths.end(), std::size_t{0});
    most_.tokens = most_.counted = static_cast<i64>(
        lengths.size() <= parts_ ? lengths[0] : (sum - lengths[0]) / parts_ + lengths[0]);
    if (most_.largest_image > 0) most_.image_tokens = most_.tokens;
  }

  job_state& job_;
  decoder_workload most_;
  std::size_t max_length_, parts_;
};

/// The results of `workload_search` by micro-batches and length limit, as it may take a second.
using known_workloads = std::map<std::pair<std::size_t, std::size_t>, decoder_workload>;

/// All that a plan depends on, so that other settings can be tried.
struct plan_scenario {
  model_weights weights;
  decoder_options model;
  dtype type;
  device_kind kind;
  std::size_t micro_batches;
  int optimizer_shards;
  split_choice split;
  std::vector<plan_device> devices{};
  std::size_t max_length = 0;
  bool eight_bit_moments = false;
  known_workloads* known = nullptr;

  decoder_workload workload(job_state& job) const {
    const auto [found, is_new] = known->try_emplace({micro_batches, max_length});
    if (is_new)
      found->second =
          workload_search(job, {.micro_batches = micro_batches, .tokens = 1}, max_length).run();
    decoder_workload work = found->second;
    work.type = type;
    work.kind = kind;
    work.optimizer_shards = model.shard_weights ? job.launch.size : optimizer_shards;
    work.devices = devices.size();
    work.eight_bit_moments = eight_bit_moments;
    return work;
  }

  model_cost costs(job_state& job) const {
    const decoder_workload work = workload(job);
    model_cost all = decoder_costs(weights, model, work);
    if (job.add_task_costs) job.add_task_costs(all, work);
    return all;
  }

  std::size_t shortfall(job_state& job) const {
    return plan_split(job.with_reference_copy(costs(job)), devices, split).tightest().shortfall();
  }
};

struct remedy {
  std::string words;
  std::function<void(plan_scenario&)> apply;
};

/// For each setting that could save memory, its values from mild to strong.
inline std::vector<std::vector<remedy>> remedies_for(job_state& job, const plan_scenario& now) {
  const setting_names& names = job.options.names;
  std::vector<std::vector<remedy>> all;
  const auto offer = [&](bool possible, remedy one) {
    if (possible) all.push_back({std::move(one)});
  };
  offer(!std::holds_alternative<split_policy>(now.split),
        {names.split + " auto", [](plan_scenario& s) { s.split = split_policy::fastest; }});
  const auto examples = static_cast<std::size_t>(job.examples_per_rank());
  all.emplace_back();
  for (std::size_t parts = now.micro_batches; parts < examples;) {
    parts = std::min(examples, 2 * parts);
    all.back().push_back({text(names.micro_batches, " ", parts),
                          [parts](plan_scenario& s) { s.micro_batches = parts; }});
  }
  offer(!now.model.recompute,
        {names.recompute, [](plan_scenario& s) { s.model.recompute = true; }});
  offer(now.optimizer_shards < job.launch.size,
        {names.shard_optimizer, [&](plan_scenario& s) { s.optimizer_shards = job.launch.size; }});
  offer(!now.model.shard_weights && job.launch.size > 1,
        {names.shard_weights, [](plan_scenario& s) { s.model.shard_weights = true; }});
  offer(!now.eight_bit_moments && !job.options.custom_optimizer,
        {names.eight_bit, [](plan_scenario& s) { s.eight_bit_moments = true; }});
  if (!job.resumed) {  // a resumed run must keep these
    offer(now.type == dtype::f32,
          {names.type + " bf16", [](plan_scenario& s) { s.type = dtype::bf16; }});
    const auto adapt = [](plan_scenario& s) {
      if (std::exchange(s.model.full, false)) s.model.lora.emplace();
    };
    // Random weights are trained in full without being asked.
    const bool asked_full = now.model.full && (now.weights.source() || job.forecasting);
    offer(now.model.full,
          {asked_full ? "an adapter instead of " + names.full : names.lora_rank + " 16", adapt});
    const auto format = job.options.settings.find(quantize_key);
    offer(format != job.options.settings.end() && !format->second.starts_with("nf4"),
          {names.quantize + " nf4" + (asked_full ? " (without " + names.full + ")" : ""),
           [adapt](plan_scenario& s) {
             adapt(s);
             s.weights = s.weights.quantized(parse_quant_format("nf4"));
           }});
    all.emplace_back();
    const auto longest = static_cast<std::size_t>(now.workload(job).longest);
    for (std::size_t length = std::bit_ceil(longest) / 2; length >= 32 && !names.max_length.empty();
         length /= 2) {
      all.back().push_back({text(names.max_length, " ", length),
                            [length](plan_scenario& s) { s.max_length = length; }});
    }
  }
  // More CPU devices would share the same memory.
  constexpr std::size_t most_devices = 8;
  all.emplace_back();
  for (std::size_t count = now.devices.size() + 1;
       now.kind == device_kind::gpu && count <= most_devices; ++count) {
    const std::size_t parts = std::min(examples, 4 * count);
    all.back().push_back({text(count, " such GPUs and ", names.micro_batches, " ", parts),
                          [count, parts](plan_scenario& s) {
                            s.devices.resize(count, s.devices.back());
                            s.split = split_policy::fastest;
                            s.micro_batches = parts;
                          }});
  }
  return all;
}

/// Names each remedy that is enough alone, and, unless one of those works on the given devices, the
/// first few that are enough together. Each is planned before it is named.
inline std::string fit_advice(job_state& job, const plan_scenario& now,
                              const std::vector<plan_device>& unlimited) {
  std::string alone, together;
  bool keeps_devices = false;  // some remedy that is enough alone needs no more of them
  plan_scenario combined = now;
  std::size_t missing = now.shortfall(job);
  for (const auto& steps : remedies_for(job, now)) {
    for (const remedy& step : steps) {
      plan_scenario trial = now;
      step.apply(trial);
      if (trial.shortfall(job) > 0) continue;
      alone += (alone.empty() ? "" : ", or ") + step.words;
      keeps_devices |= trial.devices.size() == now.devices.size();
      break;
    }
    const std::string before = together;
    const plan_scenario start = combined;
    for (const remedy& step : steps) {
      plan_scenario trial = start;
      step.apply(trial);
      const std::size_t left = missing > 0 ? trial.shortfall(job) : 0;
      if (left >= missing) continue;
      together = before + (before.empty() ? "" : " and ") + step.words;
      combined = trial;
      missing = left;
    }
  }
  const bool on_these = combined.devices.size() == now.devices.size();
  if (missing == 0 && (alone.empty() || (on_these && !keeps_devices)))
    alone = together + (alone.empty() ? "" : ", or ") + alone;
  plan_scenario roomy = now;
  roomy.devices = unlimited;
  if (roomy.shortfall(job) == 0)
    alone += text(alone.empty() ? "" : ", or ", "a higher ", job.options.names.memory_limits);
  return alone.empty() ? "no setting saves enough, so it needs devices with more memory"
                       : "it would fit with " + alone;
}

class sequence_planner final : public job_planner {
 public:
  model_cost costs(job_state& job, dtype type, device_kind kind, std::size_t devices) override {
    job.micro_batches = micro_batches_for(job, static_cast<i64>(devices));
    now_ = {job.weights,
            job.model,
            type,
            kind,
            job.micro_batches,
            job.optimizer_shards(),
            job.options.split,
            std::vector<plan_device>(devices)};
    now_->eight_bit_moments = job.eight_bit_moments();
    now_->known = &known_;
    // Forward passes keep no activations, so activation checkpointing is the closer bound.
    if (job.options.only_evaluate) now_->model.recompute = true;
    const decoder_workload work = now_->workload(job);
    job.attention = {work.longest, work.tokens};
    return now_->costs(job);
  }

  std::string advice(job_state& job, const std::vector<plan_device>& limited,
                     const std::vector<plan_device>& unlimited) override {
    now_->devices = limited;
    return fit_advice(job, *now_, unlimited);
  }

 private:
  std::optional<plan_scenario> now_;
  known_workloads known_;
};

}  // namespace berth::detail
