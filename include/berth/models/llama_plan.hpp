// The planner's costs of a `llama`.
#pragma once

#include <berth/models/costs.hpp>
#include <berth/models/llama_loader.hpp>

namespace berth {

using llama_workload = decoder_workload;

inline model_cost llama_costs(const llama_weights& weights, const llama_options& options,
                              const llama_workload& work) {
  return decoder_costs(weights, options, work);
}

}  // namespace berth
