// The plan of a run, under its own settings or others.
#pragma once

#include <berth/models/llama_plan.hpp>

#include <numeric>

#include "job.hpp"

namespace finetune {

inline constexpr std::size_t most_devices = 8;

/// What a plan depends on, so that other settings can be tried.
struct scenario {
  berth::llama_weights weights;
  berth::llama_options model;
  berth::dtype type;
  berth::device_kind kind;
  std::vector<berth::plan_device> devices;
  berth::split_choice choice;
  std::size_t micro_batches;
  std::size_t max_length = std::numeric_limits<std::size_t>::max();
};

/// The largest micro-batch that any rank meets in the rest of the run, evaluations included.
inline berth::llama_workload workload_of(job& work, const scenario& trial) {
  berth::llama_workload most{trial.type, trial.kind, trial.micro_batches, 1};
  const auto batch = static_cast<std::size_t>(work.asked.batch);
  const std::size_t parts = trial.micro_batches * static_cast<std::size_t>(work.launch.size);
  const auto meet = [&](std::vector<berth::token_row> rows) {
    for (berth::token_row& row : rows) {
      const std::size_t kept = std::min(row.ids.size(), trial.max_length);
      row = {row.ids.first(kept), row.labels.first(kept)};
      most.longest = std::max(most.longest, std::ssize(row.ids));
    }
    for (const auto& group : berth::deal_rows(rows, parts)) {
      std::int64_t tokens = 0;
      std::int64_t counted = 0;
      for (const std::size_t row : group) {
        tokens += std::ssize(rows[row].ids);
        counted += rows[row].counted();
      }
      most.tokens = std::max(most.tokens, tokens);
      most.counted = std::max(most.counted, counted);
    }
  };
  const std::int64_t total = work.schedule.total_steps;
  if (total - work.first_step <= (1 << 18) / work.asked.batch) {
    for (std::int64_t done = work.first_step; done < total; ++done)
      meet(work.rows_after(done).rows);
  } else {
    // Too many steps to go through. Each row goes to the lightest part, so no part exceeds the
    // mean by more than a row, and no step exceeds that of the longest rows.
    std::vector<std::size_t> lengths(work.data.size());
    for (std::size_t i = 0; i < lengths.size(); ++i)
      lengths[i] = std::min(work.data[i].ids.size(), trial.max_length);
    std::ranges::sort(lengths, std::greater<>());
    lengths.resize(std::min(batch, lengths.size()));
    const std::size_t sum = std::accumulate(lengths.begin(), lengths.end(), std::size_t{0});
    most.longest = static_cast<std::int64_t>(lengths[0]);
    most.tokens = most.counted = static_cast<std::int64_t>(
        lengths.size() <= parts ? lengths[0] : (sum - lengths[0]) / parts + lengths[0]);
  }
  for (const auto& rows : work.evaluation_batches()) meet(rows);
  return most;
}

inline berth::split_plan plan_for(job& work, const scenario& trial) {
  return berth::plan_split(berth::llama_costs(trial.weights, trial.model, workload_of(work, trial)),
                           trial.devices, trial.choice);
}

}  // namespace finetune
