// Groups a checkpoint's stored tensors into weights, and checks that each has all of its parts.
#pragma once

#include <berth/io/detail/packed_weights.hpp>

namespace berth::detail {

inline constexpr std::size_t max_quant_state_bytes = 1 << 16;

using catalog = std::map<std::string, catalog_entry, std::less<>>;

/// Assigns the stored tensors to weights, and refuses any scale that is left over.
class cataloguer {
 public:
  cataloguer(unclaimed_tensors stored, quant_config config)
      : left_(std::move(stored)), config_(std::move(config)) {}

  BERTH_LAZY catalog run() && {
    catalog out;
    for (const auto& [name, stored] : left_) {
      if (is_part(name) || concerns_activations(name)) continue;
      const std::string plain = packed_weight::plain_name(stored, config_);
      if (!out.emplace(plain.empty() ? name : plain, catalog_entry{stored}).second)
        fail<file_error>(stored.label(), " is a weight that is stored both plain and packed");
    }
    for (auto& [name, entry] : out) {
      if (packed_weight::plain_name(entry.main, config_).empty())
        gather(entry);
      else
        entry = packed_weight(entry.main, left_, config_).gather();
    }
    // These tools always pack, so without a packed weight the tensors are not those described.
    if (!out.empty() && (config_.method == "awq" || config_.method == "gptq") &&
        std::ranges::none_of(out,
                             [](const auto& each) { return each.second.layout.has_value(); })) {
      fail<file_error>(out.begin()->second.main.source->file.path(), ": the quant_method is '",
                       config_.method, "', but no tensor is a packed qweight");
    }
    for (const auto& [name, stored] : left_) {
      if (is_part(name))
        fail<file_error>(stored.label(),
                         " is unused: no weight here is quantized with such a scale");
    }
    return out;
  }

 private:
  BERTH_LAZY static bool ends_with_any(std::string_view name,
                                       std::initializer_list<const char*> endings) {
    return std::any_of(endings.begin(), endings.end(),
                       [&](const char* ending) { return name.ends_with(ending); });
  }

  bool is_part(std::string_view name) const {
    // A module without a matrix may have a `scale` of its own, as Gemma 4's router does.
    if (config_.method == "fp8" && ends_with_any(name, {".scale", ".qscale_weight"}))
      return left_.contains(text(name.substr(0, name.rfind('.')), ".weight"));
    if (config_.method == "mxfp4" && name.ends_with("_scales")) return true;
    if (!config_.integers.empty() && ends_with_any(name, {".scales", ".g_idx", ".weight_shape"}))
      return true;
    return name.find(".quant_state.") != std::string_view::npos ||
           ends_with_any(
               name, {".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", ".SCB",
                      ".weight_format", ".weight_scale", ".weight_scale_inv", ".weight_zero_point",
                      ".weight_g_idx", ".qzeros", ".weight_scale_2", ".weight_global_scale"});
  }

  static bool concerns_activations(std::string_view name) {
    return ends_with_any(
        name, {".input_scale", ".activation_scale", ".output_scale", ".k_scale", ".v_scale",
               ".kv_scale", ".input_zero_point", ".input_global_scale"});
  }

  stored_tensor take(const std::string& name) { return claim(left_, name); }

  /// A required part, with `count` floats or bytes.
  BERTH_LAZY stored_tensor take(const catalog_entry& entry, const std::string& name, i64 count,
                                bool floating) {
    stored_tensor part = claim(left_, entry.main, name);
    if (part.shape.elements() != count || (floating ? !part.floating() : part.dtype != "U8")) {
      fail<file_error>(part.label(), " is ", part.dtype, " ", part.shape, ", but a weight of ",
                       entry.extents(), " needs ", count, floating ? " floats" : " bytes");
    }
    return part;
  }

  BERTH_LAZY void gather(catalog_entry& entry) {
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

  BERTH_LAZY void gather_4bit(catalog_entry& entry, const stored_tensor& state,
                              std::string_view kind) {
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

  BERTH_LAZY void gather_int8(catalog_entry& entry) {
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

  BERTH_LAZY void gather_fp8(catalog_entry& entry) {
    const stored_tensor& main = entry.main;
    const bool fine_grained = config_.method == "fp8";
    const std::string_view module = main.name.substr(0, main.name.rfind('.'));
    stored_tensor scales = take(text(module, ".weight_scale"));
    if (!scales) scales = take(text(module, ".weight_scale_inv"));
    for (const char* other_name : {".scale", ".qscale_weight"}) {
      if (!scales && fine_grained) scales = take(text(module, other_name));
    }
    // Tools without that type store the exponents as bytes.
    if (fine_grained && scales.dtype == "U8") scales.dtype = "F8_E8M0";
    require<file_error>(static_cast<bool>(scales), main.label(),
                        " is FP8, but its weight_scale or weight_scale_inv is missing");
    require<file_error>(scales.floating(), scales.label(), " is ", scales.dtype,
                        ", not a float type");
    // The grid alone does not tell a block's size when the last block is ragged.
    const auto tiles =
        config_.tiles.empty() ? std::vector<fp8_tile>{{0, 0}, {1, 0}} : config_.tiles;
    std::string expected;
    for (const auto& [rows, columns] : tiles) {
      quant_layout layout = fresh_layout(quant_format::fp8, main.shape);
      const auto clipped = [](i64 size, i64 all) {
        return larger<i64>(size == 0 ? all : smaller(size, all), 1);
      };
      layout.tile_rows = clipped(rows, main.shape[0]);
      layout.tile_columns = clipped(columns, main.shape[1]);
      // compressed-tensors multiplies in the scale's type, and transformers' own method in float.
      if (!fine_grained) layout.rounding = dtype_named(scales.dtype).value_or(dtype::f32);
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

  unclaimed_tensors left_;
  quant_config config_;
};

}  // namespace berth::detail
