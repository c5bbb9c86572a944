// Finds and checks the parts of AWQ, GPTQ, packed compressed-tensors, NVFP4 and MXFP4 weights.
#pragma once

#include <berth/io/detail/catalog_entry.hpp>
#include <berth/io/detail/quant_config.hpp>

namespace berth::detail {

/// Each column's group, from a `g_idx`. Throws unless all are below `groups`.
BERTH_LAZY inline std::vector<u16> read_group_index(const stored_tensor& from, i64 groups) {
  require<file_error>(groups <= 1 << 16, from.label(), " chooses among ", groups,
                      " groups; the limit is 65536");
  std::vector<u16> out;
  for (const i64 group : on_the_host<i64>(from)) {
    if (group < 0 || group >= groups) {
      fail<file_error>(from.label(), " gives column ", out.size(), " the group ", group,
                       ", but there are ", groups, " groups");
    }
    out.push_back(static_cast<u16>(group));
  }
  return out;
}

/// Claims the parts of one weight.
class packed_weight {
 public:
  /// The plain name of the weight whose codes `stored` holds, or nothing for any other tensor.
  BERTH_LAZY static std::string plain_name(const stored_tensor& stored,
                                           const quant_config& config) {
    const std::string_view name = stored.name;
    if (config.method == "mxfp4" && name.ends_with("_blocks"))
      return std::string(name.substr(0, name.rfind('_')));
    const bool codes =
        name.ends_with(".qweight") || name.ends_with(".weight_packed") ||
        (config.method == "modelopt" && name.ends_with(".weight") && stored.dtype == "U8");
    return codes ? text(name.substr(0, name.rfind('.')), ".weight") : "";
  }

  packed_weight(const stored_tensor& main, unclaimed_tensors& others, const quant_config& config)
      : entry_{main}, others_(others), config_(config) {}

  BERTH_LAZY catalog_entry gather() && {
    const stored_tensor& main = entry_.main;
    const bool stacked = main.name.ends_with("_blocks");
    if (main.shape.rank() != (stacked ? 4 : 2) || main.bytes == 0) {
      fail<file_error>(main.label(), " has the shape ", main.shape, ", which is not that of ",
                       stacked ? "a stack of packed matrices" : "a packed matrix");
    }
    if (stacked)
      gather_stack();
    else if (main.name.ends_with(".qweight"))
      gather_awq_or_gptq();
    else if (main.dtype == "U8")
      gather_fp4();
    else
      gather_compressed_integers();
    return entry_;
  }

 private:
  std::string name_of(const char* part) const {
    const std::string_view name = entry_.main.name;
    return text(name.substr(0, name.rfind(part[0])), part);
  }
  bool has(const char* part) const { return others_.contains(name_of(part)); }
  stored_tensor take(const char* part) { return claim(others_, entry_.main, name_of(part)); }

  /// `type` is as the file spells it, or null for any of berth's floating-point types.
  static stored_tensor checked(const stored_tensor& part, const char* type, const shape& extents) {
    const bool floats = is_floating(dtype_named(part.dtype).value_or(dtype::u8));
    if (part.shape != extents || (type == nullptr ? !floats : part.dtype != type)) {
      fail<file_error>(part.label(), " is ", part.dtype, " ", part.shape,
                       ", but the weight and its settings need ",
                       type == nullptr ? "F16, BF16 or F32" : type, " ", extents);
    }
    return part;
  }

  /// Takes the scales. An `index` that lists the groups in their plain order is dropped.
  BERTH_LAZY void finish_affine(const integer_scheme& scheme, const shape& extents,
                                const char* scales, const shape& grid, const char* index) {
    entry_.scales = checked(take(scales), nullptr, grid);
    quant_layout layout{.format = scheme.bits == 4 ? quant_format::affine4 : quant_format::affine8,
                        .extents = extents,
                        .rounding = dtype_named(entry_.scales.dtype).value_or(dtype::f32),
                        .block = scheme.group,
                        .has_zeros = scheme.has_zeros};
    if (index != nullptr && (scheme.act_order || has(index))) {
      entry_.group_of = checked(take(index), "I32", {extents[1]});
      const i64 groups = layout.tiles()[1];
      for (i64 column = 0; const u16 group : read_group_index(entry_.group_of, groups)) {
        if (group != column++ / scheme.group) layout.indexed_groups = groups;
      }
    }
    entry_.layout = layout;
  }

  BERTH_LAZY void gather_awq_or_gptq() {
    const stored_tensor& main = entry_.main;
    const bool awq = config_.method == "awq";
    require<file_error>(
        awq || config_.method == "gptq", main.label(),
        " is a packed GPTQ or AWQ weight, but config.json has neither quant_method");
    checked(main, "I32", main.shape);
    const i64 in = main.shape[0] * (awq ? 1 : 8), out = main.shape[1] * (awq ? 8 : 1);
    const integer_scheme& scheme = config_.integers[0];
    const i64 groups = divide_up(in, scheme.group);
    entry_.packed_as = awq ? packing::awq : (config_.gptq_v2 ? packing::gptq_v2 : packing::gptq);
    entry_.zeros = checked(take(".qzeros"), "I32", {groups, divide_up(out, 8)});
    finish_affine(scheme, {out, in}, ".scales", {groups, out}, awq ? nullptr : ".g_idx");
  }

  BERTH_LAZY void gather_compressed_integers() {
    const stored_tensor& main = entry_.main;
    require<file_error>(config_.method == "compressed-tensors" && !config_.integers.empty(),
                        main.label(), " is packed, but config.json describes no packed integers");
    const stored_tensor sizes = take(".weight_shape");
    const auto both = on_the_host<i64>(checked(sizes, sizes.dtype == "I32" ? "I32" : "I64", {2}));
    const i64 out = both[0], in = both[1];
    if (out != main.shape[0] || in < 1 || in > 8 * main.shape[1]) {
      fail<file_error>(sizes.label(), " holds ", out, " and ", in,
                       ", which do not fit packed words of the shape ", main.shape);
    }
    const integer_scheme& scheme = scheme_for(in);
    const i64 per_word = 32 / scheme.bits, groups = divide_up(in, scheme.group);
    checked(main, "I32", {out, divide_up(in, per_word)});
    entry_.packed_as = packing::compressed;
    if (scheme.has_zeros)
      entry_.zeros = checked(take(".weight_zero_point"), "I32", {divide_up(out, per_word), groups});
    finish_affine(scheme, {out, in}, ".weight_scale", {out, groups}, ".weight_g_idx");
  }

  /// Among several schemes, the one that the tensors fit best. Its checks then name what does not.
  BERTH_LAZY const integer_scheme& scheme_for(i64 in) const {
    const auto scales = others_.find(name_of(".weight_scale"));
    const i64 groups =
        scales != others_.end() && scales->second.shape.rank() == 2 ? scales->second.shape[1] : 0;
    const auto fit = [&](const integer_scheme& scheme) {
      return std::array{divide_up(in, 32 / scheme.bits) == entry_.main.shape[1],
                        divide_up(in, scheme.group) == groups,
                        scheme.has_zeros == has(".weight_zero_point"),
                        scheme.act_order == has(".weight_g_idx")};
    };
    const integer_scheme& best = *std::ranges::max_element(config_.integers, {}, fit);
    for (const integer_scheme& other : config_.integers) {
      const bool same = other.bits == best.bits && (other.group == best.group || groups == 1);
      if (!same && fit(other) == std::array{true, true, true, true})
        fail<file_error>(entry_.main.label(), " fits several of the config_groups in config.json");
    }
    return best;
  }

  /// `extents` end with [out, in].
  void finish_fp4(const shape& extents, bool microscaled, const char* scales) {
    const bool modelopt = config_.method == "modelopt";
    const quant_layout layout = fp4_layout(microscaled ? quant_format::mxfp4 : quant_format::nvfp4,
                                           extents, modelopt ? config_.model_type : dtype::bf16);
    require<file_error>(extents[-1] % layout.block == 0, entry_.main.label(), " has rows of ",
                        extents[-1], " values, which are not whole blocks of ", layout.block);
    shape grid = extents;
    grid[grid.rank() - 1] /= layout.block;
    stored_tensor part = take(scales);
    if (part.dtype == "F8_E8M0") part.dtype = "U8";
    entry_.scales = checked(part, microscaled ? "U8" : "F8_E4M3", grid);
    entry_.packed_as = modelopt ? packing::modelopt : packing::compressed;
    entry_.layout = layout;
  }

  BERTH_LAZY void gather_fp4() {
    const stored_tensor& main = entry_.main;
    const bool modelopt = config_.method == "modelopt";
    require<file_error>(modelopt || config_.nvfp4 || config_.mxfp4, main.label(),
                        " is packed in bytes, but config.json describes neither NVFP4 nor MXFP4");
    const char* global = modelopt ? ".weight_scale_2" : ".weight_global_scale";
    const bool microscaled = config_.mxfp4 && !(config_.nvfp4 && has(global));
    finish_fp4({main.shape[0], 2 * main.shape[1]}, microscaled, ".weight_scale");
    if (microscaled) return;
    const stored_tensor& part = entry_.global_scale = take(global);
    checked(part, nullptr, part.shape.rank() == 0 ? shape{} : shape{1});
    // ModelOpt multiplies by it, and compressed-tensors divides.
    const float value = on_the_host<float>(part)[0];
    require<file_error>(std::isfinite(value) && (value > 0 || (modelopt && value == 0)),
                        part.label(), " is ", value, ", not a positive number");
  }

  /// gpt-oss's experts, which are [experts, out, in / 32, 16].
  void gather_stack() {
    const shape& stored = entry_.main.shape;
    checked(entry_.main, "U8", {stored[0], stored[1], stored[2], 16});
    finish_fp4({stored[0], stored[1], 32 * stored[2]}, true, "_scales");
  }

  catalog_entry entry_;
  unclaimed_tensors& others_;
  const quant_config& config_;
};

}  // namespace berth::detail
