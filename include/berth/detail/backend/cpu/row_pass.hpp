// The CPU's loop for `row_pass_kernel`. Exponentials dominate its time, so the common case computes
// each once and keeps them in the thread's cache.
#pragma once

#include <berth/detail/backend/cpu/simd.hpp>
#include <berth/detail/backend/cpu/skeleton.hpp>
#include <berth/detail/backend/cpu/thread_pool.hpp>
#include <berth/detail/backend/kernels/row_pass.hpp>

namespace berth::detail {

struct cached_row_pass {
  static constexpr bool by_row = true;
  static constexpr int host_width = row_pass_kernel::host_width;
  row_pass_kernel job;

  grid extent() const { return job.extent(); }

#ifndef __CUDA_ARCH__
  void operator()(const cpu_team<host_width>& team, i64 row) const {
    const token_table& table = job.table;
    const i64 token = table.token_of(job.first_row + row);
    const int target = table.target_of(token);
    if (target == nothing || !job.gradient || job.accumulate || job.bias || table.smoothing != 0 ||
        table.argmax != nullptr || table.entropy != nullptr || !job.transform.identity()) {
      return job(team, row);
    }
    auto* exps = reinterpret_cast<floats*>(
        thread_scratch<cached_row_pass>(round_up(table.vocabulary, run) * i64{sizeof(float)}));
    const row_summary summary = summarize(row, exps);
    table.describe(token, summary);
    const row_gradient slope =
        table.conclude(token, table.terms_of(token, target), job.label_logit(row, target), summary,
                       /*writes=*/true);
    const float factor = slope.probability / summary.sum;
    const view out = job.gradient.row(row);
    const i64 rounded = multiplies_bf16(out.type) ? table.vocabulary / run * run : 0;
    if (rounded > 0) scale_to_bf16(out.as<bf16>(), exps, rounded / run, factor);
    for (i64 at = rounded; at < table.vocabulary; at += run)
      lanes.store(out + at, table.vocabulary - at, scaled(exps[at / run], factor));
    out.set_number(target, exps[target / run][target % run] * factor - slope.label);
  }

 private:
  static constexpr int run = 64;
  using floats = pack<float, run>;
  static constexpr cpu_team<run> lanes{};

  /// The hardware conversion flushes subnormal gradients to zero, as the bf16 GEMMs do.
  BERTH_AVX512 static void scale_to_bf16(bf16* to, const floats* from, i64 runs, float factor) {
    for (const floats* end = from + runs; from < end; ++from, to += run) {
      const floats values = scaled(*from, factor);
      for (int at = 0; at < run; at += 32) round_run(to + at, values.lanes + at);
    }
  }

  row_summary summarize(i64 row, floats* exps) const {
    const i64 size = job.table.vocabulary;
    const view own = job.logits.row(row);
    row_summary summary;
    floats top = generate<run>([&](int) { return summary.max; });
    for (i64 at = 0; at < size; at += run)
      top = each(larger_value{}, top, lanes.load(own + at, size - at, -infinity));
    const float max = summary.max = fold(top, larger_value{});
    const view next = job.logits.row(smaller(row + 1, job.rows - 1));
    floats sum{};
    for (i64 at = 0; at < size; at += run) {
      for (i64 line = 0; line < run; line += own.type == dtype::f32 ? 16 : 32)
        __builtin_prefetch((next + smaller(at + line, size)).data, 0, 2);
      const floats p = each([max](float z) { return fast_exponential(z - max); },
                            lanes.load(own + at, size - at, -infinity));
      sum = each(add_values{}, sum, p);
      for (int lane = 0; lane < run; ++lane) exps[at / run][lane] = p[lane];
    }
    summary.sum = total(sum);
    return summary;
  }
#endif
};

template <>
inline void run_on_cpu<row_pass_kernel>(device& target, const void* erased) {
  const cached_row_pass loop{*static_cast<const row_pass_kernel*>(erased)};
  run_on_cpu<cached_row_pass>(target, &loop);
}

}  // namespace berth::detail
