// What the command line asks for. An empty value means that the default depends on the rest.
#pragma once

#include <berth/train/grpo.hpp>

#include "../training_start.hpp"

namespace grpo {

struct settings {
  std::string model, data, adapter, quantize, devices = "auto";
  std::optional<berth::dtype> type;
  std::optional<float> beta;
  berth::training_options training{.optimizer = {.learning_rate = 1e-5, .weight_decay = 0}};

  // With given completions.
  std::string gradients;
  float epsilon = 0.2F;

  // With sampled ones.
  std::string reward, reward_command, eval, split = "auto", max_memory;
  double reward_timeout = 300;
  std::optional<std::int64_t> lora_rank;
  bool recompute = false;
};

/// Takes steps on the completions in --data. Returns the exit code.
int train_on_given(const settings& asked, const examples::training_start& start);

/// Completes the prompts in --data, and learns from the rewards. Returns the exit code.
int train_on_sampled(const settings& asked, const examples::training_start& start,
                     const berth::generation_options& sampling);

}  // namespace grpo
