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
  if (!w.packed) return weight_coding::plain;
  if (w.packed->four_bit()) return weight_coding::nibbles;
  return w.packed->format == quant_format::int8 ? weight_coding::int8 : weight_coding::e4m3;
}

/// For a kernel that is about to be queued.
inline few_rows_weight few_rows_weight_of(const weight_data& w) {
  few_rows_weight out{.outputs = w.extents()[-2]};
  if (!w.packed) {
    out.plain = w.plain.value.read_rows();
    return out;
  }
  const bool stacked = !w.packed->matrices.empty();
  const quantized_data& first = stacked ? *w.packed->matrices[0] : *w.packed;
  if (stacked) out.stack = w.packed->codes.read().data;
  if (first.four_bit())
    out.nibbles = first.read_nibbles();
  else
    out.bytes = first.read_bytes();
  return out;
}

/// One launch, for weights of one coding.
inline void launch_few_rows(const array& y, bool accumulate, const array& x,
                            std::span<const weight_data> weights, const dispatch* experts) {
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
    return w.packed ? rows <= limits.quantized_rows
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
