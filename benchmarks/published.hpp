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

inline nlohmann::json gemma4_31b() {
  return {{"model_type", "gemma4_text"},
          {"vocab_size", 262144},
          {"hidden_size", 5376},
          {"intermediate_size", 21504},
          {"num_hidden_layers", 60},
          {"num_attention_heads", 32},
          {"num_key_value_heads", 16},
          {"num_global_key_value_heads", 4},
          {"attention_k_eq_v", true},
          {"sliding_window", 1024},
          {"final_logit_softcapping", 30.0},
          {"hidden_size_per_layer_input", 0}};
}

/// The published model has 35 `blocks`, of which 20 are `shared`.
inline nlohmann::json gemma4_e2b(int blocks, int shared) {
  nlohmann::json config{{"model_type", "gemma4_text"},
                        {"vocab_size", 262144},
                        {"hidden_size", 1536},
                        {"intermediate_size", 6144},
                        {"num_hidden_layers", blocks},
                        {"num_key_value_heads", 1},
                        {"num_kv_shared_layers", shared},
                        {"use_double_wide_mlp", true},
                        {"final_logit_softcapping", 30.0}};
  for (int i = 1; i <= blocks; ++i)
    config["layer_types"].push_back(i % 5 == 0 ? "full_attention" : "sliding_attention");
  return config;
}

inline nlohmann::json gpt_oss_20b() {
  return {{"model_type", "gpt_oss"},
          {"vocab_size", 201088},
          {"num_hidden_layers", 24},
          {"num_local_experts", 32},
          {"num_experts_per_tok", 4},
          {"rope_scaling",
           {{"rope_type", "yarn"},
            {"factor", 32.0},
            {"original_max_position_embeddings", 4096},
            {"truncate", false}}}};
}

inline std::vector<std::string> attention_targets() {
  return {"q_proj", "k_proj", "v_proj", "o_proj"};
}

}  // namespace benchmark
