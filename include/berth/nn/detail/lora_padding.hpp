// The layout for the projection's padded strategy. The frozen weights of layers that read the same
// input are joined into one matrix. That matrix and the activations get LoRA padding: a few spare
// columns after each row for the adapters' narrow matrices, so that one GEMM takes both.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/nn/detail/layer_data.hpp>

namespace berth::detail {

/// The rows of the stacked A. cuBLAS's fast kernels need a multiple of 8.
inline i64 stacked_depth(i64 ranks) { return round_up(ranks, 8); }

/// The LoRA padding for adapters of these ranks. The large GEMM also multiplies each output by the
/// zeros beside its own B, which at high ranks costs more than it saves.
inline i64 padding_for_ranks(i64 ranks) { return ranks <= 256 ? stacked_depth(ranks) : 0; }

inline array allocate_padded(device& place, dtype type, i64 rows, i64 columns, i64 padding) {
  const i64 stride =
      padding == 0 ? columns : round_up(columns + padding, place.tuning().row_alignment);
  return allocate_strided(place, type, rows, columns, stride);
}

// These two take a matrix that is known to have that much padding.
inline array with_padding(const array& x, i64 padding) {
  return sliced(x, 1, 0, x.extents[1] + padding);
}
inline array padding_of(const array& x, i64 padding) { return sliced(x, 1, x.extents[1], padding); }

/// Whether the matrix `x`, and `padding` columns after each row, may be overwritten. The gaps
/// between its rows are spare if nothing else refers to its memory.
inline bool is_spare(const array& x, i64 padding) {
  const i64 end = x.offset + x.extents[0] * x.strides[0];
  return x.memory.use_count() == 1 && x.strides[1] == 1 && x.strides[0] >= x.extents[1] + padding &&
         static_cast<std::size_t>(end * size_of(x.type)) <= x.memory->bytes() &&
         !x.memory->borrowed();
}

/// A joined matrix has padding after its rows for B, and as many rows below them for A.
struct joined_layout {
  i64 outputs = 0, inputs = 0;  ///< with the zeros
  i64 padding = 0;
  zero_padding zeros{};

  bool operator==(const joined_layout&) const = default;

  array allocate(device& place, dtype type) const {
    return sliced(allocate_padded(place, type, outputs + padding, inputs, padding), 0, 0, outputs);
  }

  /// Nothing if one of the weights is trained or quantized.
  static std::optional<joined_layout> of(const layer_group& group, zero_padding zeros) {
    i64 rows = 0, ranks = 0;
    for (const linear_data& layer : group) {
      if (layer.weight.packed || layer.weight.plain.origin) return std::nullopt;
      rows += layer.weight.extents()[0] + zeros.outputs;
      if (layer.adapter.a) ranks += layer.adapter.a.value.extents[0];
    }
    return {{rows, group[0].weight.extents()[-1] + zeros.inputs, padding_for_ranks(ranks), zeros}};
  }
};

/// The deleter of a joined matrix's memory. It is the proof that the gaps there are padding, and
/// not the user's data around a slice.
struct joined_owner {
  std::shared_ptr<storage> memory;
  joined_layout layout;

  void operator()(storage* /*same*/) { memory.reset(); }
};

/// Makes the weights slices of one matrix, if they can be.
BERTH_LAZY inline void join_weights(layer_group& group, zero_padding zeros = {}) {
  const auto layout = joined_layout::of(group, zeros);
  const bool has_zeros = zeros != zero_padding{};
  if (!layout || (group.size() == 1 && layout->padding == 0 && !has_zeros)) return;
  const array& model = group[0].weight.plain.value;
  array joined = layout->allocate(model.place(), model.type);
  joined.memory = {joined.memory.get(), joined_owner{joined.memory, *layout}};
  joined.memory->mark_scratch();  // any forward pass may write the padding
  if (has_zeros) map_into(joined, formula::copy, 0.0F);
  i64 first = 0;
  for (linear_data& layer : group) {
    array& values = layer.weight.plain.value;
    const array own = sliced(sliced(joined, 0, first, values.extents[0]), 1, 0, values.extents[1]);
    assign(own, std::exchange(values, own));
    first += own.extents[0] + zeros.outputs;
  }
}

/// The matrix that `join_weights` made for exactly these layers, or nothing. Each pass looks it up,
/// because the user may have replaced a weight or an adapter since.
inline array joined_matrix_of(const layer_group& group, zero_padding zeros) {
  const auto layout = joined_layout::of(group, zeros);
  const array& first = group[0].weight.plain.value;
  const auto* owner = std::get_deleter<joined_owner>(first.memory);
  if (owner == nullptr || owner->layout != layout) return {};
  const auto stride = static_cast<i64>(first.memory->bytes()) / size_of(first.type) /
                      (layout->outputs + layout->padding);
  i64 row = 0;
  for (const linear_data& layer : group) {
    const array& own = layer.weight.plain.value;
    if (own.memory != first.memory || own.offset != row * stride || own.strides != shape{stride, 1})
      return {};
    row += own.extents[0] + zeros.outputs;
  }
  return sliced(sliced(first, 0, 0, layout->outputs), 1, 0, layout->inputs);
}

}  // namespace berth::detail
