// The CPU's loop for `few_rows_kernel`, the skinny GEMM of decoding.
#pragma once

#include <berth/detail/backend/cpu/dot_gemm.hpp>
#include <berth/detail/backend/kernels/few_rows.hpp>

namespace berth::detail {

/// Outputs in a strip, the unit of work. Strips are numbered by group and then by weight.
inline constexpr i64 few_rows_strip = 16;

#ifndef __CUDA_ARCH__
template <class T>
class few_rows_strips {
 public:
  explicit few_rows_strips(const few_rows_kernel& job)
      : job_(job), depth_(round_up(job.inputs, dot_gemm<T>::padding)) {}

  void run(i64 first, i64 last) {
    const i64 strips = job_.tiles(few_rows_strip);
    for (i64 index = first / strips; index * strips < last; ++index) {
      const row_group group = job_.group_at(index);
      if (group.rows > 0) load(group);
      i64 start = index * strips, column = 0;
      for (int i = 0; i < job_.count && group.rows > 0; ++i) {
        const stored_matrix w(job_.weights[i], job_.inputs, group.expert);
        const i64 end = smaller((last - start) * few_rows_strip, w.outputs);
        for (i64 at = larger<i64>(first - start, 0) * few_rows_strip; at < end; at += width) {
          const i64 count = smaller(width, end - at);
          dot_gemm<T>{x_, x_stride_, group.rows, w, at, count, sums_, width}.run();
          store(group, column + at, count);
        }
        start += divide_up(w.outputs, few_rows_strip);
        column += w.outputs;
      }
    }
  }

 private:
  /// The outputs whose sums are converted together.
  static constexpr i64 width = 128;

  void load(const row_group& group) {
    std::byte* scratch = thread_scratch<few_rows_strips>(
        group.rows * (width * i64{sizeof(float)} + depth_ * i64{sizeof(T)}));
    sums_ = reinterpret_cast<float*>(scratch);
    const view first = job_.x.row(group.first);
    const bool in_place = first.type == dtype_of<T> && depth_ == job_.inputs;
    T* const copy = reinterpret_cast<T*>(sums_ + group.rows * width);
    x_ = in_place ? first.as<T>() : copy;
    x_stride_ = in_place ? job_.x.stride : depth_;
    for (i64 row = 0; row < group.rows && !in_place; ++row)
      read_padded(copy + row * depth_, depth_, job_.x.row(group.first + row), job_.inputs);
  }

  void store(const row_group& group, i64 column, i64 count) const {
    for (i64 row = 0; row < group.rows; ++row) {
      const view to = job_.y.row(group.first + row) + column;
      float* const sums = sums_ + row * width;
      if (job_.accumulate) {
        float before[width];
        read_padded(before, width, to, count);
        for (int i = 0; i < width; ++i) sums[i] += before[i];
      }
      write_elements(to, sums, count, 1);
    }
  }

  const few_rows_kernel& job_;
  i64 depth_;
  const T* x_ = nullptr;
  i64 x_stride_ = 0;
  float* sums_ = nullptr;
};

/// Quantized values are rounded to x's type, as when they are dequantized for a GEMM.
BERTH_LAZY inline bool multiplies_bf16(const few_rows_kernel& job) {
  return multiplies_bf16(job.x.first.type) &&
         std::all_of(job.weights, job.weights + job.count, [](const few_rows_weight& w) {
           return !w.plain || w.plain.first.type == dtype::bf16;
         });
}
#endif

template <>
inline void run_on_cpu<few_rows_kernel>(device& target, const void* erased) {
#ifndef __CUDA_ARCH__
  const auto& job = *static_cast<const few_rows_kernel*>(erased);
  const auto strips = [job](i64 first, i64 last) {
    if (multiplies_bf16(job)) return few_rows_strips<bf16>(job).run(first, last);
    few_rows_strips<float>(job).run(first, last);
  };
  // Prefetching restarts in each range, so use few ranges.
  static_cast<cpu_device&>(target).enqueue_ranges(job.groups() * job.tiles(few_rows_strip),
                                                  few_rows_strip * job.rows * job.inputs, strips,
                                                  /*ranges_per_thread=*/job.slots > 0 ? 8 : 2);
#endif
}

}  // namespace berth::detail
