// Published models' shapes, as their config.json has them.
#pragma once

#include <berth/io/adapter.hpp>

#include <nlohmann/json.hpp>

namespace benchmark {

/// Every other key has its default.
inline nlohmann::json qwen3_5_9b() {
  return {{"model_type", "qwen3_5_text"}, {"vocab_size", 248320}};
}

/// The usual seven projections, and the five of the delta layers.
inline std::vector<std::string> qwen3_5_targets() {
  std::vector<std::string> all = berth::lora_options::all_projections();
  all.insert(all.end(), {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"});
  return all;
}

}  // namespace benchmark
