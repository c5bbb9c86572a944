// Says when --quantize has no effect.
#pragma once

#include <berth/base/launcher.hpp>
#include <berth/models/model_weights.hpp>

#include <nlohmann/json.hpp>

#include <ostream>

namespace examples {

/// A matrix that is stored quantized keeps its format. Only rank 0 writes.
inline void report_quantization(const std::string& format, const berth::model_weights& weights,
                                std::ostream& out) {
  const auto& source = weights.source();
  if (format.empty() || format == "off" || !source ||
      !source->config().contains("quantization_config") || berth::read_launcher().rank != 0)
    return;
  const berth::checkpoint stored(source->folder());
  int before = 0;
  int now = 0;
  for (const std::string& name : stored.names()) {
    before += stored.is_quantized(name) ? 1 : 0;
    now += source->is_quantized(name) ? 1 : 0;
  }
  if (before == 0) return;
  out << "warning: --quantize " << format << " has no effect on the " << before
      << " matrices that the checkpoint stores quantized"
      << (now == before ? ", and there are no others\n"
                        : "; it applies to the other " + std::to_string(now - before) + "\n");
}

}  // namespace examples
