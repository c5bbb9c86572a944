// One cuBLAS GEMM: what it refuses, and what it computes. Matrices are column-major.
#pragma once

#include <berth/base/detail/view.hpp>

#include <cublas_v2.h>

#include <algorithm>
#include <simulator/runtime/host_gemm.hpp>
#include <simulator/runtime/machine.hpp>

namespace simulator {

using berth::dtype;
using berth::detail::i64;
using berth::detail::view;

/// A [rows, columns] operand, stored as it is or transposed.
struct matrix {
  matrix(const char* called, cudaDataType type, int height, int width, int step,
         cublasOperation_t form)
      : name(called), rows(height), columns(width), leading(step), transposed(form != CUBLAS_OP_N) {
    expect(type == CUDA_R_32F || type == CUDA_R_16BF || type == CUDA_R_16F,
           "that type is not simulated");
    data.type = type == CUDA_R_32F ? dtype::f32 : (type == CUDA_R_16BF ? dtype::bf16 : dtype::f16);
    expect(rows > 0 && columns > 0, "an extent is not positive");
    expect(leading >= (transposed ? columns : rows), "the leading dimension of ", name, " is ",
           leading, ", less than its ", transposed ? columns : rows, " stored rows");
  }

  matrix at(const void* address, i64 elements = 0) const {
    matrix moved = *this;
    moved.data = view{const_cast<void*>(address), data.type} + elements;
    return moved;
  }

  i64 offset(i64 row, i64 column) const {
    return transposed ? row * leading + column : column * leading + row;
  }

  std::size_t bytes(i64 more_elements = 0) const {
    return static_cast<std::size_t>((offset(rows - 1, columns - 1) + 1 + more_elements) *
                                    berth::detail::size_of(data.type));
  }

  bool aligned_to(i64 size) const { return reinterpret_cast<std::intptr_t>(data.data) % size == 0; }

  /// The block that holds a whole batch, whose stride may have either sign.
  std::shared_ptr<block> checked_memory(i64 batches, i64 stride) const {
    expect(aligned_to(berth::detail::size_of(data.type)), name, " is not aligned");
    const i64 last = (batches - 1) * stride;
    return memory_on(current_gpu, (data + std::min<i64>(last, 0)).data, bytes(std::abs(last)));
  }

  /// A part of it, in the same orientation.
  host_matrix widened(int row, int column, int height, int width) const {
    const i64 lines = transposed ? height : width, length = transposed ? width : height;
    host_matrix part{std::vector<double>(static_cast<std::size_t>(lines * length)), height, width,
                     transposed};
    (data + offset(row, column)).visit([&](const auto* stored) {
      double* next = part.values.data();
      for (i64 line = 0; line < lines; ++line) {
        for (i64 i = 0; i < length; ++i) *next++ = static_cast<float>(stored[line * leading + i]);
      }
    });
    return part;
  }

  const char* name;
  view data;
  int rows, columns, leading;
  bool transposed;
};

/// c = alpha a b + beta c
struct blas_gemm {
  matrix a, b, c;
  float alpha, beta;

  /// Refuses what cuBLAS would, and counts the rest.
  void admit(int batches, cublasComputeType_t compute) const {
    const dtype type = a.data.type;
    expect(batches > 0, "an extent is not positive");
    expect(compute == CUBLAS_COMPUTE_32F && b.data.type == type &&
               (c.data.type == type || c.data.type == dtype::f32),
           "cuBLAS does not take these types together");
    // As PyTorch has it: a T4 multiplies bf16, but not into float. Asking breaks no rule.
    if (type == dtype::bf16 && state().model.capability < 80 &&
        (c.data.type == dtype::f32 || state().refuses_bf16))
      throw refusal{cudaErrorNotSupported};
    gemm_counts& counts = state().blas_gemms;
    ++(type == dtype::f32 ? counts.f32 : (type == dtype::bf16 ? counts.bf16 : counts.f16));
  }

  void run() const {
    constexpr int most_depth = 256;  // bounds the copies of the operands
    std::vector<double> sums(static_cast<std::size_t>(i64{c.rows} * c.columns));
    for (int k = 0, depth = 0; k < a.columns; k += depth) {
      depth = std::min(most_depth, a.columns - k);
      add_product(sums, a.widened(0, k, a.rows, depth), b.widened(k, 0, depth, b.columns));
    }
    const double* sum = sums.data();
    for (i64 column = 0; column < c.columns; ++column) {
      for (i64 at = c.offset(0, column); at < c.offset(c.rows, column); ++at) {
        const float kept = beta == 0 ? 0 : beta * c.data.number(at);
        c.data.set(at, alpha * static_cast<float>(*sum++) + kept);
      }
    }
  }
};

}  // namespace simulator
