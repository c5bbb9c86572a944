// The formats of quantized weights.
#pragma once

#include <berth/base/error.hpp>

#include <cstdint>
#include <string_view>

namespace berth {

/// bitsandbytes' NF4, FP4 and int8, and FP8 E4M3. `nf4_double` is NF4 with QLoRA's double
/// quantization of the scales: 4.13 bits per value instead of 4.5.
///
/// The last four come only from checkpoints. The affine ones hold AWQ, GPTQ and compressed-tensors'
/// packed integers: a value is (code - zero point) * scale.
enum class quant_format : std::uint8_t {
  nf4,
  fp4,
  int8,
  fp8,
  nf4_double,
  affine4,
  affine8,
  nvfp4,
  mxfp4
};

constexpr const char* to_string(quant_format format) {
  constexpr const char* names[] = {"nf4",     "fp4",     "int8",  "fp8",  "nf4-double",
                                   "affine4", "affine8", "nvfp4", "mxfp4"};
  return names[static_cast<int>(format)];
}

/// The format called `name`: "nf4", "nf4-double", "fp4", "int8" or "fp8". Throws for any other.
inline quant_format parse_quant_format(std::string_view name) {
  using enum quant_format;
  for (const quant_format format : {nf4, fp4, int8, fp8, nf4_double}) {
    if (name == to_string(format)) return format;
  }
  detail::fail("quantize: '", name, "' is not a format; choose nf4, nf4-double, fp4, int8 or fp8");
}

}  // namespace berth
