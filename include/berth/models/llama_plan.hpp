// What training a Llama costs in memory and time, for `plan_split`.
#pragma once

#include <berth/models/llama_loader.hpp>
#include <berth/parallel/plan.hpp>

namespace berth {

/// The most that a step asks of the model.
struct llama_workload {
  dtype type = dtype::f32;
  device_kind kind = device_kind::cpu;
  std::size_t micro_batches = 1;
  std::int64_t tokens = 0;        ///< in one micro-batch
  std::int64_t counted = tokens;  ///< those of them that have a label
  std::int64_t longest = tokens;  ///< in one row
};

/// The costs of training this model with `next_token_loss` and `adamw`. The bytes are an upper
/// bound on what `memory_usage` counts. Reads no tensor, and throws for options that `llama`
/// refuses.
model_cost llama_costs(const llama_weights& weights, llama_options options,
                       const llama_workload& work);

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/impl/llama_plan.hpp>
#endif
