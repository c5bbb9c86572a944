// What training a decoder costs in memory and time, for `plan_split`.
#pragma once

#include <berth/models/model_weights.hpp>
#include <berth/parallel/plan.hpp>

namespace berth {

/// The largest training step.
struct decoder_workload {
  dtype type = dtype::f32;
  device_kind kind = device_kind::cpu;
  std::size_t micro_batches = 1;
  std::int64_t tokens = 0;        ///< in one micro-batch
  std::int64_t counted = tokens;  ///< those of them that have a label
  std::int64_t longest = tokens;  ///< in one sequence
  int optimizer_shards = 1;       ///< the ranks that shard the optimizer's state (ZeRO-1)
  std::int64_t image_tokens = 0;  ///< in one micro-batch
  std::int64_t largest_image = image_tokens;  ///< its tokens
  std::size_t devices = 1;  ///< of the pipeline, over which `split_head` shards the head
};

/// The costs of training this model with `next_token_loss` and `adamw`. The bytes are an upper
/// bound on what `memory_usage` counts. Each block is run on a device that only counts, so this
/// reads no tensor and touches no real device. Throws for options that `decoder` refuses.
BERTH_LAZY model_cost decoder_costs(const model_weights& weights, const decoder_options& options,
                                    const decoder_workload& work);

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/costs.inl>
#endif
