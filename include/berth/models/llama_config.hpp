// The shape of a Llama, Qwen2 or Qwen3 model, as one plain struct.
#pragma once

#include <berth/base/shape.hpp>
#include <berth/models/detail/llama_view.hpp>

#include <map>

namespace berth {

/// The sizes of a `llama`. `llama_family::config` has the same, and any windows too.
struct llama_config {
  std::int64_t vocabulary = 0, hidden = 0, intermediate = 0, blocks = 0;
  std::int64_t heads = 0, key_value_heads = 0, head_size = 0;
  float norm_epsilon = 1e-6F;
  bool tied = false;  ///< the head is the embedding
  bool qkv_bias = false, output_bias = false, mlp_bias = false;
  bool head_norms = false;  ///< each query and key head is normalised, as in Qwen3
  std::optional<std::int64_t> padding_id{};
  std::vector<float> frequencies{};  ///< RoPE's, [head_size / 2]
  float rope_scale = 1;              ///< as in `rope_settings`

  /// The [out, in] weights of one block's linear layers, by their name within the block.
  std::map<std::string, shape> linear_shapes() const;

  /// "model.layers.N"
  static std::string block_name(std::int64_t block) {
    return "model.layers." + std::to_string(block);
  }

  /// Every tensor of the model, by its name in a checkpoint.
  std::map<std::string, shape> tensor_shapes() const;

  /// Multiply-adds a token in one block's linear layers, and in the head.
  double block_cost() const;
  double head_cost() const { return static_cast<double>(hidden * vocabulary); }
};

/// Reads the contents of config.json; `path` is for messages. Throws a `file_error` that names any
/// architecture or active setting that berth does not implement.
llama_config parse_llama_config(const nlohmann::json& contents,
                                const std::filesystem::path& path = "config.json");

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/llama_config.inl>
#endif
