// What the command line asks for. An empty value means that the default depends on the rest.
#pragma once

#include <berth/base/element.hpp>
#include <berth/optim/schedule.hpp>

#include <optional>
#include <string>
#include <vector>

namespace finetune {

struct settings {
  std::string config;
  std::string model, data, eval;
  std::int64_t max_length = 0;
  std::string quantize;

  std::string devices;
  std::optional<berth::dtype> type;
  std::string split = "auto";
  std::string max_memory;
  bool recompute = false, shard_optimizer = false;

  std::optional<std::int64_t> steps, epochs, micro_batches;
  std::int64_t batch = 8;
  std::optional<double> rate;
  double warmup = 0;
  berth::decay decay = berth::decay::constant;
  double weight_decay = 0.01;
  bool decay_only_matrices = false;
  float clip = 1;
  std::optional<double> router_loss;
  bool no_shuffle = false;
  std::uint64_t seed = 0;

  std::optional<std::int64_t> lora_rank;
  std::optional<double> lora_alpha, lora_dropout;
  std::vector<std::string> lora_targets, modules_to_save;
  bool ensure_weight_tying = false, untie = false;
  std::string adapter;
  bool full = false;

  std::string out, log, trace, merge;
  std::int64_t save_every = 0, eval_every = 0;
  double save_minutes = 10;
  bool resume = false, keep_best = false, eval_only = false;
};

/// Runs the whole job, and returns the exit code.
int run(const settings& asked);

/// The same for --merge.
int merge(const settings& asked);

}  // namespace finetune
