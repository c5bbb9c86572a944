// What config.json and bitsandbytes' quant_state say about quantized weights.
#pragma once

#include <berth/io/detail/header.hpp>
#include <berth/quant/detail/matrix.hpp>

#include <cmath>

namespace berth::detail {

/// The rows and columns that share an FP8 scale; 0 for all of them.
using tile_size = std::array<i64, 2>;

/// The quantization settings of config.json.
struct quant_config {
  std::string method;
  std::vector<tile_size> tiles;  ///< empty if it does not say
};

inline tile_size tile_in(const nlohmann::json& list, const char* key,
                         const std::filesystem::path& path) {
  const auto size_at = [&](std::size_t axis) {
    const bool there = list.is_array() && list.size() == 2 && list[axis].is_number();
    const double size = there ? list[axis].get<double>() : 0;  // 128.0 is as good as 128
    require_of(path,
               size >= 1 && size < static_cast<double>(max_elements) && size == std::floor(size),
               key, " must be two positive whole numbers");
    return static_cast<i64>(size);
  };
  return {size_at(0), size_at(1)};
}

inline std::vector<tile_size> compressed_tensors_tiles(const nlohmann::json& settings,
                                                       const std::filesystem::path& path) {
  require_of(path, member(settings, "transform_config").empty(),
             "berth does not apply a compressed-tensors transform_config");
  const std::string_view sparsity =
      string_in(member(member(settings, "sparsity_config"), "format"));
  require_of(path, sparsity.empty() || sparsity == "dense",
             "berth does not read the sparsity_config's format '", printable(sparsity), "'");
  // Without groups, only activations or the KV cache are quantized.
  const std::string_view format = string_in(member(settings, "format"));
  const bool plain =
      member(settings, "config_groups").empty() && (format.empty() || format == "dense");
  require_of(path,
             plain || format == "float-quantized" || format == "naive-quantized" ||
                 format == "mixed-precision",
             "berth reads compressed-tensors only as float-quantized, not as '", printable(format),
             "'");
  std::vector<tile_size> tiles;
  for (const nlohmann::json& group : member(settings, "config_groups")) {
    const nlohmann::json& weights = member(group, "weights");
    if (weights.is_null()) continue;
    require_of(path, string_in(member(weights, "type")) == "float",
               "berth reads compressed-tensors only with FP8 weights, not with the type '",
               printable(string_in(member(weights, "type"))), "'");
    const nlohmann::json& bits = member(weights, "num_bits");
    require_of(path, bits.is_null() || bits == 8, "num_bits is ", printable(bits.dump()),
               "; berth reads compressed-tensors only with FP8 weights");
    std::string_view strategy = string_in(member(weights, "strategy"));
    if (const nlohmann::json& size = member(weights, "group_size"); strategy.empty())
      strategy = size.is_null() ? "tensor" : (size == -1 ? "channel" : "group");
    if (strategy == "block") {
      tiles.push_back(tile_in(member(weights, "block_structure"), "block_structure", path));
    } else {
      require_of(path, strategy == "tensor" || strategy == "channel", "the FP8 strategy is '",
                 printable(strategy), "'; berth reads tensor, channel and block");
      tiles.push_back({strategy == "channel" ? 1 : 0, 0});
    }
  }
  return tiles;
}

inline quant_config parse_quant_config(const nlohmann::json& config,
                                       const std::filesystem::path& path) {
  require_of(path, config.is_object(), "this is not a JSON object");
  const nlohmann::json& stated = member(config, "quantization_config");
  const nlohmann::json& settings = inactive(stated) ? member(config, "compression_config") : stated;
  if (inactive(settings)) return {};
  require_of(path, settings.is_object(), "quantization_config is not a JSON object");
  quant_config out{std::string(string_in(member(settings, "quant_method"))), {}};
  // These two win over quant_method, which old checkpoints lack.
  for (const char* key : {"load_in_4bit", "load_in_8bit"}) {
    if (!inactive(member(settings, key)) || (out.method.empty() && settings.contains(key)))
      out.method = "bitsandbytes";
  }
  if (out.method == "compressed-tensors") {
    const nlohmann::json& inner = member(settings, "quantization_config");
    out.tiles = compressed_tensors_tiles(inner.is_null() ? settings : inner, path);
  } else if (out.method == "fp8") {
    const nlohmann::json& size = member(settings, "weight_block_size");
    if (!size.is_null())
      out.tiles = {tile_in(size, "weight_block_size", path)};
    else if (!settings.contains("weight_block_size"))
      out.tiles = {{128, 128}, {0, 0}};  // the defaults of transformers and of vLLM
    else
      out.tiles = {{0, 0}};
  } else {
    const char* known_as = out.method == "gptq" ? " (GPTQ)" : out.method == "awq" ? " (AWQ)" : "";
    require_of(path, out.method == "bitsandbytes", "berth does not read the quant_method '",
               printable(out.method), "'", known_as,
               "; it reads bitsandbytes, fp8 and compressed-tensors, or quantizes a plain model");
  }
  return out;
}

/// The JSON that bitsandbytes stores beside a 4-bit weight. `what` starts an error's message.
inline quant_layout parse_quant_state(std::string_view source, const std::string& what) {
  const nlohmann::json state = parse_json(source, what);
  const auto need = [&](bool valid, const char* key, const char* expected) {
    require<file_error>(valid, what, ": ", key, " must be ", expected);
  };
  const std::string_view kind = string_in(member(state, "quant_type"));
  need(kind == "nf4" || kind == "fp4", "quant_type", "nf4 or fp4");
  const auto extents = shape_in(member(state, "shape"));
  need(extents && extents->rank() == 2, "shape", "two whole numbers with a product below 2^59");
  const std::string_view type = string_in(member(state, "dtype"));
  need(type == "float32" || type == "bfloat16" || type == "float16", "dtype",
       "float32, bfloat16 or float16");
  const auto block_size = [&](const char* key) {
    const i64 size = count_in(member(state, key));
    need(size > 0 && size <= max_elements, key, "a positive whole number");
    return size;
  };
  quant_layout layout{parse_quant_format(kind), *extents,
                      type == "float32"   ? dtype::f32
                      : type == "float16" ? dtype::f16
                                          : dtype::bf16,
                      block_size("blocksize")};
  if (state.contains("nested_blocksize") || state.contains("nested_offset")) {
    layout.outer_block = block_size("nested_blocksize");
    need(string_in(member(state, "nested_dtype")) == "float32", "nested_dtype", "float32");
    const nlohmann::json& offset = member(state, "nested_offset");
    need(offset.is_number() && std::abs(offset.get<double>()) < 3e38, "nested_offset", "a float");
    layout.offset = static_cast<float>(offset.get<double>());
  }
  return layout;
}

}  // namespace berth::detail
