// Choosing between the kernel for few rows and BLAS.
#pragma once

#include <berth/detail/backend/cpu/few_rows.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/multiply.hpp>
#include <berth/nn/decoding.hpp>
#include <berth/nn/detail/dispatch.hpp>

namespace berth {
namespace detail {

inline weight_coding coding_of(const weight_data& w) {
  return w.packed ? w.packed->coding() : weight_coding::plain;
}

/// For a kernel that is about to be queued.
inline few_rows_weight few_rows_weight_of(const weight_data& w) {
  const i64 outputs = w.extents()[-2];
  if (!w.packed) return {.outputs = outputs, .plain = w.plain.value.read_rows()};
  return {.outputs = outputs, .codes = w.packed->read(), .host = w.packed->kernels.host};
}

/// One launch, for weights of one coding.
BERTH_LAZY inline void launch_few_rows(const array& y, bool accumulate, const array& x,
                                       std::span<const weight_data> weights,
                                       const dispatch* experts) {
  few_rows_kernel job{.x = x.read_rows(),
                      .y = y.write_rows(),
                      .accumulate = accumulate,
                      .rows = x.extents[0],
                      .inputs = x.extents[1],
                      .coding = coding_of(weights[0])};
  for (const weight_data& w : weights) job.weights[job.count++] = few_rows_weight_of(w);
  if (experts != nullptr) {
    job.rows = experts->tokens();
    job.experts = experts->table();
    job.slots = experts->slots();
  }
  launch(y.place(), job);
}

/// With more than a few rows, this calls BLAS.
BERTH_OUT_OF_LINE void multiply_few_rows(const array& y, bool accumulate, const array& x,
                                         std::span<const weight_data> weights,
                                         const dispatch* experts) {
  if (y.elements() == 0) return;
  if (experts != nullptr) return launch_few_rows(y, accumulate, x, weights, experts);
  const decoding_tuning& limits = x.place().tuning().decoding;
  const auto suits_kernel = [&, rows = x.extents[0]](const weight_data& w) {
    return w.packed
               ? rows <= limits.quantized_rows && w.packed->indexed_groups <= limits.indexed_groups
               : rows <= limits.plain_rows && w.plain.value.strides[1] == 1;
  };
  for (i64 first = 0; !weights.empty();) {
    const weight_data& w = weights[0];
    const std::size_t most =
        suits_kernel(w) ? smaller<std::size_t>(weights.size(), few_rows_kernel::most_weights) : 1;
    std::size_t count = 1;
    i64 outputs = w.extents()[0];
    while (count < most && suits_kernel(weights[count]) &&
           coding_of(weights[count]) == coding_of(w))
      outputs += weights[count++].extents()[0];
    const array own = sliced(y, 1, first, outputs);
    if (suits_kernel(w))
      launch_few_rows(own, accumulate, x, weights.first(count), nullptr);
    else
      multiply_into(own, x, transposed(w.values(x.type)), 1, accumulate ? 1 : 0);
    first += outputs;
    weights = weights.subspan(count);
  }
}

}  // namespace detail

BERTH_OUT_OF_LINE decoding::decoding() : state_(&detail::multiply_few_rows) {}

}  // namespace berth
