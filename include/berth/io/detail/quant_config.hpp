// What config.json and bitsandbytes' quant_state say about quantized weights.
#pragma once

#include <berth/io/detail/folder.hpp>
#include <berth/io/detail/header.hpp>
#include <berth/quant/detail/matrix.hpp>

#include <cctype>
#include <cmath>

namespace berth::detail {

/// The rows and columns that share an FP8 scale; 0 for all of them.
using fp8_tile = std::array<i64, 2>;

/// One scheme for integer weights.
struct integer_scheme {
  int bits = 4;
  i64 group = unbounded;  ///< the columns that share a scale
  bool has_zeros = true;
  bool act_order = false;  ///< the checkpoint must list each column's group
};

/// The quantization settings of config.json.
struct quant_config {
  std::string method;
  std::vector<fp8_tile> tiles{};  ///< of FP8; empty if it does not say
  std::vector<integer_scheme> integers{};
  bool nvfp4 = false, mxfp4 = false;  ///< which of compressed-tensors' FP4 formats may occur
  bool gptq_v2 = false;               ///< zero points are stored as they are, and not less 1
  dtype model_type = dtype::bf16;     ///< which ModelOpt rounds to
};

inline std::optional<dtype> torch_type(std::string_view name) {
  if (name == "float32") return dtype::f32;
  if (name == "float16") return dtype::f16;
  return name == "bfloat16" ? std::optional(dtype::bf16) : std::nullopt;
}

/// The value under `key`, or else that under its `other` name.
BERTH_LAZY inline const nlohmann::json& either(const nlohmann::json& object, const char* key,
                                               const char* other) {
  return member(object, member(object, key).is_null() ? other : key);
}

/// A `group_size`, where -1 stands for a whole row.
BERTH_LAZY inline i64 group_size_in(const nlohmann::json& size, const std::filesystem::path& path) {
  require_of(path, size == -1 || count_in(size) > 0, "group_size is ", printable(size.dump()),
             ", not -1 or a positive whole number");
  return size == -1 ? unbounded : count_in(size);
}

BERTH_LAZY inline fp8_tile tile_in(const nlohmann::json& list, const char* key,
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

/// Adds the `weights` of one of compressed-tensors' `config_groups`, which is stored in `format`.
BERTH_LAZY inline void add_compressed_scheme(quant_config& out, const nlohmann::json& weights,
                                             std::string_view format,
                                             const std::filesystem::path& path) {
  const std::string_view type = string_in(member(weights, "type"));
  const nlohmann::json &bits = member(weights, "num_bits"), &size = member(weights, "group_size");
  std::string_view strategy = string_in(member(weights, "strategy"));
  if (strategy.empty()) strategy = size.is_null() ? "tensor" : (size == -1 ? "channel" : "group");
  const auto stored_as = [&](const char* own) {
    return format == own || format == "mixed-precision";
  };
  if (type == "int" && (bits == 4 || bits == 8) && stored_as("pack-quantized")) {
    require_of(path, strategy == "group" || strategy == "channel", "the integer strategy is '",
               printable(strategy), "'; berth reads group and channel");
    const nlohmann::json& order = member(weights, "actorder");
    out.integers.push_back({.bits = bits == 4 ? 4 : 8,
                            .group = strategy == "group" ? group_size_in(size, path) : unbounded,
                            .has_zeros = member(weights, "symmetric") == false,
                            .act_order = order == true || order == "group" || order == "dynamic"});
  } else if (type == "float" && bits == 4 && size == 16 && stored_as("nvfp4-pack-quantized")) {
    out.nvfp4 = true;
  } else if (type == "float" && bits == 4 && size == 32 && stored_as("mxfp4-pack-quantized")) {
    out.mxfp4 = true;
  } else {
    require_of(path,
               type == "float" && (bits.is_null() || bits == 8) &&
                   (stored_as("float-quantized") || format == "naive-quantized"),
               "berth does not read '", printable(format), "' weights with the type '",
               printable(type), "', num_bits ", printable(bits.dump()), " and group_size ",
               printable(size.dump()), "; it reads packed int4 and int8, FP8, NVFP4 and MXFP4");
    require_of(path, strategy == "tensor" || strategy == "channel" || strategy == "block",
               "the FP8 strategy is '", printable(strategy),
               "'; berth reads tensor, channel and block");
    out.tiles.push_back(strategy == "block"
                            ? tile_in(member(weights, "block_structure"), "block_structure", path)
                            : fp8_tile{strategy == "channel" ? 1 : 0, 0});
  }
}

BERTH_LAZY inline void parse_compressed_tensors(quant_config& out, const nlohmann::json& settings,
                                                const std::filesystem::path& path) {
  require_of(path, member(settings, "transform_config").empty(),
             "berth does not apply a compressed-tensors transform_config");
  const std::string_view sparsity =
      string_in(member(member(settings, "sparsity_config"), "format"));
  require_of(path, sparsity.empty() || sparsity == "dense",
             "berth does not read the sparsity_config's format '", printable(sparsity), "'");
  // Without groups, only activations or the KV cache are quantized, or FP8's scales tell the rest.
  const std::string_view format = string_in(member(settings, "format"));
  const nlohmann::json& groups = member(settings, "config_groups");
  require_of(path,
             !groups.empty() || format.empty() || format == "dense" ||
                 format == "float-quantized" || format == "naive-quantized" ||
                 format == "mixed-precision",
             "the format is '", printable(format), "', but config_groups is missing");
  for (const nlohmann::json& group : groups) {
    const std::string_view own = string_in(member(group, "format"));
    if (const nlohmann::json& weights = member(group, "weights"); !weights.is_null())
      add_compressed_scheme(out, weights, own.empty() ? format : own, path);
  }
}

/// AWQ's and GPTQ's settings. Their other layouts have tensors of the same names.
BERTH_LAZY inline void parse_awq_or_gptq(quant_config& out, const nlohmann::json& settings,
                                         const std::filesystem::path& path) {
  const bool awq = out.method == "awq";
  const char* name = awq ? "AWQ" : "GPTQ";
  const auto refuse_unless = [&](bool valid, const char* key, const char* expected) {
    require_of(path, valid, "the ", out.method, " setting ", key, " is ",
               printable(member(settings, key).dump()), "; berth reads ", name, " only with ",
               expected);
  };
  refuse_unless(either(settings, "bits", "w_bit") == 4, "bits", "4 bits");
  for (const char* key : {awq ? "version" : "checkpoint_format", "format"}) {
    std::string layout(string_in(member(settings, key)));
    for (char& letter : layout)
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    refuse_unless(member(settings, key).is_null() ||
                      (awq ? layout == "gemm" : layout == "gptq" || layout == "gptq_v2"),
                  key, awq ? "gemm" : "gptq or gptq_v2");
  }
  refuse_unless(!awq || member(settings, "zero_point") != false, "zero_point", "zero points");
  refuse_unless(member(settings, "backend") != "llm-awq", "backend", "AutoAWQ's layout");
  refuse_unless(inactive(member(settings, "is_marlin_format")), "is_marlin_format", "false");
  out.gptq_v2 = !awq && either(settings, "checkpoint_format", "format") == "gptq_v2";
  const nlohmann::json& size = either(settings, "group_size", "q_group_size");
  out.integers = {{.group = size.is_null() ? 128 : group_size_in(size, path),
                   .act_order = !awq && !inactive(member(settings, "desc_act"))}};
}

/// ModelOpt's `settings`, from config.json or from hf_quant_config.json.
BERTH_LAZY inline quant_config parse_modelopt(const nlohmann::json& config,
                                              const nlohmann::json& settings,
                                              const std::filesystem::path& path) {
  const std::string_view algorithm = string_in(member(settings, "quant_algo"));
  require_of(path, algorithm == "NVFP4", "the quant_algo is '", printable(algorithm),
             "'; berth reads ModelOpt only as NVFP4");
  const nlohmann::json& size = member(settings, "group_size");
  require_of(path, size.is_null() || size == 16, "group_size is ", printable(size.dump()),
             ", but NVFP4 has 16");
  quant_config out{"modelopt"};
  for (const nlohmann::json* level : {&member(config, "text_config"), &config}) {
    out.model_type =
        torch_type(string_in(either(*level, "dtype", "torch_dtype"))).value_or(out.model_type);
  }
  return out;
}

BERTH_LAZY inline quant_config parse_quant_config(const nlohmann::json& config,
                                                  const std::filesystem::path& path) {
  require_of(path, config.is_object(), "this is not a JSON object");
  const nlohmann::json& stated = member(config, "quantization_config");
  const nlohmann::json& settings = inactive(stated) ? member(config, "compression_config") : stated;
  if (inactive(settings)) return {};
  require_of(path, settings.is_object(), "quantization_config is not a JSON object");
  quant_config out{std::string(string_in(member(settings, "quant_method")))};
  // These two win over quant_method, which old checkpoints lack.
  for (const char* key : {"load_in_4bit", "load_in_8bit"}) {
    if (!inactive(member(settings, key)) || (out.method.empty() && settings.contains(key)))
      out.method = "bitsandbytes";
  }
  if (out.method == "compressed-tensors") {
    const nlohmann::json& inner = member(settings, "quantization_config");
    parse_compressed_tensors(out, inner.is_null() ? settings : inner, path);
  } else if (out.method == "awq" || out.method == "gptq") {
    parse_awq_or_gptq(out, settings, path);
  } else if (out.method == "modelopt") {
    return parse_modelopt(config, settings, path);
  } else if (out.method == "fp8") {
    const nlohmann::json& size = member(settings, "weight_block_size");
    if (!size.is_null())
      out.tiles = {tile_in(size, "weight_block_size", path)};
    else if (!settings.contains("weight_block_size"))
      out.tiles = {{128, 128}, {0, 0}};  // the defaults of transformers and of vLLM
    else
      out.tiles = {{0, 0}};
  } else {
    require_of(path, out.method == "bitsandbytes" || out.method == "mxfp4",
               "berth does not read the quant_method '", printable(out.method),
               "'; it reads awq, bitsandbytes, compressed-tensors, fp8, gptq, modelopt and mxfp4, "
               "or quantizes a plain model");
  }
  return out;
}

/// The settings of the checkpoint whose config.json is at `path`. ModelOpt's older exports have
/// them only in a file beside it.
BERTH_LAZY inline quant_config read_quant_config(const nlohmann::json& config,
                                                 const std::filesystem::path& path) {
  quant_config stated = parse_quant_config(config, path);
  const std::filesystem::path beside = path.parent_path() / "hf_quant_config.json";
  if (!stated.method.empty() || !is_present(beside)) return stated;
  const nlohmann::json file = read_json_file(beside);
  const nlohmann::json& settings = member(file, "quantization");
  // The tensors alone describe its FP8 weights.
  const bool fp4 = string_in(member(settings, "quant_algo")).find("FP4") != std::string_view::npos;
  return fp4 ? parse_modelopt(config, settings, beside) : stated;
}

/// The JSON that bitsandbytes stores beside a 4-bit weight. `what` starts an error's message.
BERTH_LAZY inline quant_layout parse_quant_state(std::string_view source, const std::string& what) {
  const nlohmann::json state = parse_json(source, what);
  const auto need = [&](bool valid, const char* key, const char* expected) {
    require<file_error>(valid, what, ": ", key, " must be ", expected);
  };
  const std::string_view kind = string_in(member(state, "quant_type"));
  need(kind == "nf4" || kind == "fp4", "quant_type", "nf4 or fp4");
  const auto extents = shape_in(member(state, "shape"));
  need(extents && extents->rank() == 2, "shape", "two whole numbers with a product below 2^59");
  const auto type = torch_type(string_in(member(state, "dtype")));
  need(type.has_value(), "dtype", "float32, bfloat16 or float16");
  const auto block_size = [&](const char* key) {
    const i64 size = count_in(member(state, key));
    need(size > 0 && size <= max_elements, key, "a positive whole number");
    return size;
  };
  quant_layout layout{parse_quant_format(kind), *extents, *type, block_size("blocksize")};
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
