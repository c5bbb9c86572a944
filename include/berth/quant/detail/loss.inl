// A weight as the head of a fused loss.
#pragma once

#include <berth/quant/loss.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE head_source head_from(const shared_quantized& q, dtype type) {
  return {q->extents, [q, type] { return dequantized(*q, type); }};
}

BERTH_OUT_OF_LINE head_source head_from(const weight_data& w, dtype type) {
  return w.packed ? head_from(w.packed, type) : head_source(w.plain);
}

}  // namespace berth::detail
