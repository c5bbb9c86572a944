// Groups a checkpoint's stored tensors into weights, and checks that each has all of its parts.
#pragma once

#include <berth/io/reader.hpp>
#include <berth/quant/data.hpp>

namespace berth::detail {

inline constexpr std::size_t max_quant_state_bytes = 1 << 16;

/// A tensor under its plain name. Without a layout it is stored plain, in `main`.
struct catalog_entry {
  stored_tensor main;
  std::optional<quant_layout> layout{};
  stored_tensor scales{}, levels{}, scale_levels{}, outer_scales{};

  const shape& extents() const { return layout ? layout->extents : main.shape; }
  std::size_t file_bytes() const {
    return main.bytes + scales.bytes + levels.bytes + scale_levels.bytes + outer_scales.bytes;
  }
};
using catalog = std::map<std::string_view, catalog_entry>;

/// The rows and columns that share an FP8 scale; 0 for all of them.
using tile_size = std::array<i64, 2>;

/// What config.json adds to the keys.
struct quant_config {
  std::string method;
  std::vector<tile_size> tiles;  ///< empty if it does not say
};

inline tile_size tile_in(const nlohmann::json& list, const char* key,
                         const std::filesystem::path& path) {
  const auto size_at = [&](std::size_t axis) {
    const bool there = list.is_array() && list.size() == 2 && list[axis].is_number();
    const double size = there ? list[axis].get<double>() : 0;  // 128.0 is as good as 128
    require_of(path, size >= 1 && size < 0x1p59 && size == std::floor(size), key,
               " must be two positive whole numbers");
    return static_cast<i64>(size);
  };
  return {size_at(0), size_at(1)};
}

inline std::vector<tile_size> compressed_tensors_tiles(const nlohmann::json& settings,
                                                       const std::filesystem::path& path) {
  const std::string_view format = string_in(member(settings, "format"));
  require_of(path, format == "float-quantized" || format == "naive-quantized",
             "berth reads compressed-tensors only as float-quantized, not as '", printable(format),
             "'");
  require_of(path, member(settings, "transform_config").empty(),
             "berth does not apply a compressed-tensors transform_config");
  std::vector<tile_size> tiles;
  for (const nlohmann::json& group : member(settings, "config_groups")) {
    const nlohmann::json& weights = member(group, "weights");
    if (weights.is_null()) continue;
    require_of(path, string_in(member(weights, "type")) == "float",
               "berth reads compressed-tensors only with FP8 weights, not with the type '",
               printable(string_in(member(weights, "type"))), "'");
    const std::string_view strategy = string_in(member(weights, "strategy"));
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
  const nlohmann::json& settings =
      member(config,
             config.contains("quantization_config") ? "quantization_config" : "compression_config");
  if (settings.is_null()) return {};
  require_of(path, settings.is_object(), "quantization_config is not a JSON object");
  quant_config out{std::string(string_in(member(settings, "quant_method"))), {}};
  if (out.method.empty() &&
      (settings.contains("load_in_4bit") || settings.contains("load_in_8bit")))
    out.method = "bitsandbytes";
  if (out.method == "compressed-tensors") {
    out.tiles = compressed_tensors_tiles(settings, path);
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
    need(size > 0 && size <= i64{1} << 59, key, "a positive whole number");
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

/// Takes each weight's parts out of the stored tensors, so that what is left over can be refused.
class cataloguer {
 public:
  cataloguer(std::map<std::string_view, stored_tensor> stored, quant_config config)
      : left_(std::move(stored)), config_(std::move(config)) {}

  catalog run() && {
    catalog out;
    for (const auto& [name, stored] : left_) {
      for (const char* ending : {".qweight", ".qzeros", ".weight_packed"}) {
        if (name.ends_with(ending))
          fail<file_error>(stored.label(),
                           " is a packed GPTQ or AWQ weight, which berth does not read");
      }
      if (!is_part(name) && !concerns_activations(name)) out.emplace(name, catalog_entry{stored});
    }
    for (auto& [name, entry] : out) gather(entry);
    for (const auto& [name, stored] : left_) {
      if (is_part(name))
        fail<file_error>(stored.label(),
                         " is unused: no weight here is quantized with such a scale");
    }
    return out;
  }

 private:
  static bool ends_with_any(std::string_view name, std::initializer_list<const char*> endings) {
    return std::any_of(endings.begin(), endings.end(),
                       [&](const char* ending) { return name.ends_with(ending); });
  }

  static bool is_part(std::string_view name) {
    return name.find(".quant_state.") != std::string_view::npos ||
           ends_with_any(name, {".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map",
                                ".SCB", ".weight_format", ".weight_scale", ".weight_scale_inv",
                                ".weight_zero_point", ".weight_g_idx"});
  }

  static bool concerns_activations(std::string_view name) {
    return ends_with_any(name, {".input_scale", ".activation_scale", ".output_scale", ".k_scale",
                                ".v_scale", ".kv_scale", ".input_zero_point"});
  }

  stored_tensor take(const std::string& name) {
    const auto node = left_.extract(name);
    return node ? node.mapped() : stored_tensor{};
  }

  /// A part that must be there, with `count` floats or bytes.
  stored_tensor take(const catalog_entry& entry, const std::string& name, i64 count,
                     bool floating) {
    stored_tensor part = take(name);
    if (!part)
      fail<file_error>(entry.main.label(), " is quantized, but ", printable(name), " is missing");
    if (part.shape.elements() != count || (floating ? !part.floating() : part.dtype != "U8")) {
      fail<file_error>(part.label(), " is ", part.dtype, " ", part.shape, ", but a weight of ",
                       entry.extents(), " needs ", count, floating ? " floats" : " bytes");
    }
    return part;
  }

  void gather(catalog_entry& entry) {
    const stored_tensor& main = entry.main;
    for (const char* kind : {"nf4", "fp4"}) {
      if (const auto state = take(text(main.name, ".quant_state.bitsandbytes__", kind)))
        return gather_4bit(entry, state, kind);
    }
    const bool is_weight = main.name.ends_with(".weight");
    const bool matrix = main.shape.rank() == 2;
    const bool column = matrix && main.shape[0] > 1 && main.shape[1] == 1;
    if (left_.contains(text(main.name, ".absmax")) ||
        (is_weight && column && (main.dtype == "U8" || config_.method == "bitsandbytes"))) {
      fail<file_error>(main.label(), " is packed in 4 bits, but its quant_state is missing");
    }
    if (is_weight && matrix && main.dtype == "I8") return gather_int8(entry);
    if (is_weight && matrix && main.dtype == "F8_E4M3") return gather_fp8(entry);
    if (!main.floating() && (is_weight || !dtype_named(main.dtype))) {
      fail<file_error>(main.label(), " is ", main.dtype, " ", main.shape,
                       ", which is in no format that berth reads");
    }
  }

  void gather_4bit(catalog_entry& entry, const stored_tensor& state, std::string_view kind) {
    require<file_error>(state.bytes <= max_quant_state_bytes, state.label(), " has ", state.bytes,
                        " bytes; the limit is ", max_quant_state_bytes);
    const quant_layout layout = parse_quant_state(state.raw(), state.label());
    require<file_error>(kind == to_string(layout.format), state.label(), " has the quant_type ",
                        layout.format);
    require<file_error>(static_cast<i64>(entry.main.bytes) == layout.code_bytes(),
                        entry.main.label(), " has ", entry.main.bytes, " bytes, but the shape ",
                        layout.extents, " of its quant_state needs ", layout.code_bytes());
    entry.layout = layout;
    const std::string name(entry.main.name);
    entry.scales = take(entry, name + ".absmax", layout.scale_count(), !layout.nested());
    entry.levels = take(entry, name + ".quant_map", 16, true);
    if (!layout.nested()) return;
    entry.outer_scales = take(entry, name + ".nested_absmax", layout.outer_count(), true);
    entry.scale_levels = take(entry, name + ".nested_quant_map", 256, true);
  }

  void gather_int8(catalog_entry& entry) {
    const std::string_view name = entry.main.name;
    entry.layout = fresh_layout(quant_format::int8, entry.main.shape);
    entry.scales =
        take(entry, text(name.substr(0, name.rfind('.')), ".SCB"), entry.main.shape[0], true);
    if (const auto order = take(text(name, "_format"))) {
      require<file_error>(
          order.bytes == 1 && order.raw()[0] == 0, order.label(),
          " is not 0, so the weight is in a tiled layout; save the model again with "
          "a recent bitsandbytes");
    }
  }

  void gather_fp8(catalog_entry& entry) {
    const stored_tensor& main = entry.main;
    stored_tensor scales = take(text(main.name, "_scale"));
    if (!scales) scales = take(text(main.name, "_scale_inv"));
    require<file_error>(static_cast<bool>(scales), main.label(),
                        " is FP8, but its weight_scale or weight_scale_inv is missing");
    require<file_error>(scales.floating(), scales.label(), " is ", scales.dtype,
                        ", not a float type");
    // The grid alone does not tell a block's size when the last block is ragged.
    const auto tiles =
        config_.tiles.empty() ? std::vector<tile_size>{{0, 0}, {1, 0}} : config_.tiles;
    std::string expected;
    for (const auto& [rows, columns] : tiles) {
      quant_layout layout = fresh_layout(quant_format::fp8, main.shape);
      const auto clipped = [](i64 size, i64 all) {
        return larger<i64>(size == 0 ? all : smaller(size, all), 1);
      };
      layout.tile_rows = clipped(rows, main.shape[0]);
      layout.tile_columns = clipped(columns, main.shape[1]);
      layout.rounding = dtype_named(scales.dtype).value_or(dtype::f32);
      const shape grid = layout.tiles();
      expected += text(expected.empty() ? "" : " or ", grid);
      const bool listed =
          scales.shape.rank() < 2 && grid[1] == 1 && scales.shape.elements() == grid[0];
      if (scales.shape != grid && !listed) continue;
      require<file_error>(!entry.layout || (entry.layout->tile_rows == layout.tile_rows &&
                                            entry.layout->tile_columns == layout.tile_columns),
                          scales.label(), " fits several of the block sizes in config.json");
      entry.layout = layout;
    }
    require<file_error>(entry.layout.has_value(), scales.label(), " has the shape ", scales.shape,
                        ", but by config.json a weight of ", main.shape, " needs ", expected);
    entry.scales = scales;
  }

  std::map<std::string_view, stored_tensor> left_;
  quant_config config_;
};

}  // namespace berth::detail
