// The instructions of one trip through each hot kernel's main loop, with 16-bit values.
// tests/ledger/test_instructions.py counts them in the sm_90 machine code, and fails if a figure
// here is lower. They include the branches that a trip does not take, and about 5% for other
// releases of nvcc.
#pragma once

#include <array>

namespace ledger::loops {

struct main_loop {
  const char* name;
  double instructions;
};

/// A lane multiplies 16 bytes of each of four outputs, on the tensor cores.
inline constexpr main_loop nibble_gemm{"few rows, 4 bits", 700};
inline constexpr main_loop int8_gemm{"few rows, int8", 420};
inline constexpr main_loop e4m3_gemm{"few rows, fp8", 470};
inline constexpr main_loop nvfp4_gemm{"few rows, nvfp4", 690};
inline constexpr main_loop affine4_gemm{"few rows, affine4", 685};
inline constexpr main_loop affine8_gemm{"few rows, affine8", 375};
inline constexpr main_loop indexed4_gemm{"few rows, act-order", 1030};
/// In the order of `weight_coding`.
inline constexpr std::array few_rows{nibble_gemm,  int8_gemm,    e4m3_gemm,    nvfp4_gemm,
                                     affine4_gemm, affine8_gemm, indexed4_gemm};

/// A lane takes eight columns of four keys and values.
inline constexpr main_loop four_heads{"cache attention, 4 heads", 1150};
inline constexpr main_loop eight_heads{"cache attention, 8 heads", 2080};
/// A lane takes eight columns of one split.
inline constexpr main_loop merge{"merge splits", 75};

/// A lane takes eight logits.
inline constexpr main_loop argmax{"sample, argmax", 170};
inline constexpr main_loop histogram{"sample, histogram", 750};
inline constexpr main_loop gumbel_max{"sample, Gumbel-max", 1260};
inline constexpr main_loop softmax_sum{"sample, softmax", 510};

/// These have no loop. A lane writes four times eight values.
inline constexpr main_loop flat{"dequantize, flat", 610};
inline constexpr main_loop windowed{"dequantize, window", 580};
inline constexpr main_loop indexed{"dequantize, act-order", 850};

inline constexpr std::array all{nibble_gemm,  int8_gemm,     e4m3_gemm,  nvfp4_gemm,  affine4_gemm,
                                affine8_gemm, indexed4_gemm, four_heads, eight_heads, merge,
                                argmax,       histogram,     gumbel_max, softmax_sum, flat,
                                windowed,     indexed};

}  // namespace ledger::loops
