// Which settings would make a model fit.
#pragma once

#include <bit>

#include "job.hpp"

namespace finetune {

inline constexpr std::size_t most_devices = 8;

/// What a plan depends on, so that other settings can be tried.
struct scenario {
  berth::model_weights weights;
  berth::decoder_options model;
  berth::dtype type;
  berth::device_kind kind;
  std::vector<berth::plan_device> devices;
  berth::split_choice choice;
  std::size_t micro_batches;
  std::size_t max_length = 0;
  bool shards_optimizer = false;  ///< although the job does not
};

inline berth::decoder_workload workload_of(job& work, const scenario& trial) {
  auto most =
      work.training->workload(trial.type, trial.kind, trial.micro_batches, trial.max_length);
  if (trial.shards_optimizer) most.optimizer_shards = berth::read_launcher().size;
  return most;
}

struct remedy {
  std::string words;
  std::function<void(scenario&)> apply;
};

/// The settings that are left to change, each as its steps from mild to strong.
inline std::vector<std::vector<remedy>> remedies_for(job& work, const scenario& now) {
  std::vector<std::vector<remedy>> all;
  const auto offer = [&](bool possible, const char* words, std::function<void(scenario&)> apply) {
    if (possible) all.push_back({{words, std::move(apply)}});
  };
  offer(!std::holds_alternative<berth::split_policy>(now.choice), "--split auto",
        [](scenario& s) { s.choice = berth::split_policy::fastest; });
  const auto rows = static_cast<std::size_t>(work.training->examples_a_rank());
  all.emplace_back();
  for (std::size_t parts = now.micro_batches; parts < rows;) {
    parts = std::min(rows, 2 * parts);
    all.back().push_back({"--micro-batches " + std::to_string(parts),
                          [parts](scenario& s) { s.micro_batches = parts; }});
  }
  offer(!now.model.recompute, "--recompute", [](scenario& s) { s.model.recompute = true; });
  offer(!work.asked.shard_optimizer && berth::read_launcher().size > 1, "--shard-optimizer",
        [](scenario& s) { s.shards_optimizer = true; });
  if (!work.start.saved) {  // these would make it another run
    offer(now.type == berth::dtype::f32, "--dtype bf16",
          [](scenario& s) { s.type = berth::dtype::bf16; });
    const auto adapt = [](scenario& s) {
      if (std::exchange(s.model.full, false)) s.model.lora.emplace();
    };
    offer(now.model.full, work.asked.full ? "an adapter instead of --full" : "--lora-rank 16",
          adapt);
    const auto quantize = [adapt, &work](scenario& s) {
      adapt(s);
      s.weights = quantized(work.weights, work.asked, "nf4");
    };
    offer(!work.start.quantize.starts_with("nf4"),
          work.asked.full ? "--quantize nf4 (without --full)" : "--quantize nf4", quantize);
    all.emplace_back();
    const auto longest = static_cast<std::size_t>(workload_of(work, now).longest);
    for (std::size_t length = std::bit_ceil(longest) / 2; length >= 32; length /= 2) {
      all.back().push_back({"--max-length " + std::to_string(length),
                            [length](scenario& s) { s.max_length = length; }});
    }
  }
  // More CPU devices would share the same memory.
  all.emplace_back();
  for (std::size_t count = now.devices.size() + 1;
       now.kind == berth::device_kind::gpu && count <= most_devices; ++count) {
    const std::size_t parts = std::min(rows, 4 * count);
    all.back().push_back(
        {std::to_string(count) + " such cards and --micro-batches " + std::to_string(parts),
         [count, parts](scenario& s) {
           s.devices.resize(count, s.devices.back());
           s.choice = berth::split_policy::fastest;
           s.micro_batches = parts;
         }});
  }
  return all;
}

/// Each remedy is planned before it is named. If none is enough alone, the first few together.
inline std::string advice(job& work, const scenario& now,
                          const std::vector<berth::plan_device>& unlimited) {
  const auto shortfall = [&](const scenario& s) {
    const auto costs = berth::decoder_costs(s.weights, s.model, workload_of(work, s));
    return berth::plan_split(costs, s.devices, s.choice).tightest().shortfall();
  };
  std::string alone;
  std::string together;
  scenario combined = now;
  std::size_t missing = shortfall(now);
  for (const auto& steps : remedies_for(work, now)) {
    for (const remedy& step : steps) {
      scenario trial = now;
      step.apply(trial);
      if (shortfall(trial) > 0) continue;
      alone += (alone.empty() ? "" : ", or ") + step.words;
      break;
    }
    const std::string before = together;
    const scenario start = combined;
    for (const remedy& step : steps) {
      scenario trial = start;
      step.apply(trial);
      const std::size_t left = missing > 0 ? shortfall(trial) : 0;
      if (left >= missing) continue;
      together = before + (before.empty() ? "" : " and ") + step.words;
      combined = trial;
      missing = left;
    }
  }
  if (alone.empty() && missing == 0) alone = together;
  scenario roomy = now;
  roomy.devices = unlimited;
  if (shortfall(roomy) == 0)
    alone += (alone.empty() ? "" : ", or ") + std::string("a higher --max-memory");
  return alone.empty() ? "no setting saves enough, so it needs devices with more memory"
                       : "it would fit with " + alone;
}

}  // namespace finetune
