// The size of a quantized checkpoint's weights, from its config.json alone.
#pragma once

#include <berth/io/detail/quant_config.hpp>

namespace berth {

/// The format in which random weights take about the memory of this checkpoint's, or nothing if
/// `config` names no quantization. `mxfp4` is gpt-oss's, which holds only the experts. Of several
/// schemes the widest counts. Throws a `file_error` that names `path` if berth cannot read them.
BERTH_LAZY inline std::optional<quant_format> format_of_like_size(
    const nlohmann::json& config, const std::filesystem::path& path) {
  using enum quant_format;
  const detail::quant_config stored = detail::read_quant_config(config, path);
  if (stored.method == "mxfp4") return mxfp4;
  if (stored.method == "bitsandbytes") {
    const nlohmann::json& settings = detail::member(config, "quantization_config");
    if (detail::inactive(detail::member(settings, "load_in_4bit"))) return int8;
    return detail::member(settings, "bnb_4bit_use_double_quant") == true ? nf4_double : nf4;
  }
  if (!stored.tiles.empty()) return fp8;
  for (const detail::integer_scheme& scheme : stored.integers) {
    if (scheme.bits == 8) return int8;
  }
  if (!stored.integers.empty() || stored.nvfp4 || stored.mxfp4 || stored.method == "modelopt")
    return nf4;
  return std::nullopt;
}

}  // namespace berth
