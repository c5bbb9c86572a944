// bf16 GEMMs that cuBLAS does not support, as float GEMMs of converted panels.
#pragma once

#include <berth/detail/backend/cuda/gemm.cuh>
#include <berth/detail/backend/cuda/pool.cuh>
#include <berth/detail/backend/kernels/map.hpp>
#include <berth/detail/backend/records.hpp>

namespace berth::detail {

/// Like cuBLAS's own workspace, the panels are not counted among the device's tensors.
class widened_gemm {
 public:
  /// `stream` is the compute stream of `target`.
  widened_gemm(device& target, cuda_gemm& blas, cuda_pool& pool, stream_ref stream,
               const gemm_call& call)
      : target_(&target),
        blas_(&blas),
        stream_(stream),
        call_(call),
        a_floats_(floats_for(call.m, call.k)),
        b_floats_(floats_for(call.k, call.n)),
        c_floats_(rounds() ? floats_for(call.m, call.n) : 0),
        batches_(smaller(call.batch, max_floats / floats_per_batch())),
        scratch_(pool, static_cast<std::size_t>(batches_ * floats_per_batch()) * sizeof(float),
                 stream, "a bf16 GEMM, which this GPU computes in float") {}

  void run() const {
    for (i64 batch = 0; batch < call_.batch; batch += batches_) {
      for (i64 row = 0; row < call_.m; row += panel) {
        for (i64 column = 0; column < call_.n; column += panel) tile(batch, row, column);
      }
    }
  }

 private:
  /// Copying a panel of this size takes a small share of the time that multiplying it does.
  static constexpr i64 panel = 2048;
  static constexpr i64 max_floats = 3 * panel * panel;

  /// The floats of a panel in either orientation, with aligned rows.
  static i64 floats_for(i64 rows, i64 columns) {
    return round_up(smaller(rows, panel), 8) * round_up(smaller(columns, panel), 8);
  }

  i64 floats_per_batch() const { return a_floats_ + b_floats_ + c_floats_; }
  bool rounds() const { return call_.c.data.type != dtype::f32; }

  /// The place of a [rows, columns] panel of `x`, `first` floats into each batch's scratch.
  gemm_operand panel_of(const gemm_operand& x, i64 rows, i64 columns, i64 first) const {
    return {.data = view{scratch_.data(), dtype::f32} + first,
            .stride = round_up(x.transposed ? rows : columns, 8),
            .batch_stride = floats_per_batch(),
            .transposed = x.transposed};
  }

  /// Converts [rows, columns] operands of the same orientation.
  void copy(const gemm_operand& to, const gemm_operand& from, i64 batches, i64 rows,
            i64 columns) const {
    if (from.transposed) std::swap(rows, columns);
    const auto walk = [](const gemm_operand& x) {
      return map_kernel<float>::strided{
          .data = x.data, .column_stride = 1, .strides = {x.stride, x.batch_stride}};
    };
    map_kernel<float> kernel;
    kernel.operands[0] = walk(to);
    kernel.operands[1] = walk(from);
    kernel.axes = 2;
    kernel.extents[0] = rows;
    kernel.extents[1] = batches;
    kernel.size = {batches * rows, columns};
    launch_listed(*target_, kernel);
  }

  /// One panel of the result. Its sums stay in float over the whole depth, and are rounded once.
  void tile(i64 batch, i64 row, i64 column) const {
    gemm_call part = call_;
    part.batch = smaller(batches_, call_.batch - batch);
    part.m = smaller(panel, call_.m - row);
    part.n = smaller(panel, call_.n - column);
    const gemm_operand result = moved(call_.c, batch, row, column);
    part.c = rounds() ? panel_of(result, part.m, part.n, a_floats_ + b_floats_) : result;
    if (rounds() && call_.beta != 0) copy(part.c, result, part.batch, part.m, part.n);
    for (i64 k = 0; k < call_.k; k += panel) {
      part.k = smaller(panel, call_.k - k);
      part.a = panel_of(call_.a, part.m, part.k, 0);
      part.b = panel_of(call_.b, part.k, part.n, a_floats_);
      copy(part.a, moved(call_.a, batch, row, k), part.batch, part.m, part.k);
      copy(part.b, moved(call_.b, batch, k, column), part.batch, part.k, part.n);
      (*blas_)(stream_, part);
      part.beta = 1;
    }
    if (rounds()) copy(result, part.c, part.batch, part.m, part.n);
  }

  device* target_;
  cuda_gemm* blas_;
  stream_ref stream_;
  gemm_call call_;
  i64 a_floats_, b_floats_, c_floats_;
  i64 batches_;  ///< that fit the scratch together
  pool_scratch scratch_;
};

}  // namespace berth::detail
