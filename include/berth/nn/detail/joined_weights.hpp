// The frozen weights of layers that read the same input, as one matrix with room for their
// adapters.
#pragma once

#include <berth/nn/detail/adapters.hpp>
#include <berth/nn/detail/margins.hpp>

namespace berth::detail {

/// The margin that adapters of these ranks get. In the large GEMM each output is multiplied with
/// the zeros beside its own B too, which at high ranks costs more than it saves.
inline i64 margin_for(i64 ranks) { return ranks <= 256 ? stacked_depth(ranks) : 0; }

/// [outputs, inputs], with a margin after its rows for B and another below them for A.
inline array allocate_joined(device& place, dtype type, const shape& extents, i64 margin) {
  return sliced(allocate_with_margin(place, type, extents[0] + margin, extents[1], margin), 0, 0,
                extents[0]);
}

/// The matrix that would hold a group's weights, unless one of them is trained or quantized.
inline std::optional<storage::joined_matrix> joined_size_of(const layer_group& group,
                                                            zero_padding zeros) {
  i64 outputs = 0;
  i64 ranks = 0;
  for (const linear_data& layer : group) {
    if (layer.weight.packed || layer.weight.plain.origin) return std::nullopt;
    outputs += layer.weight.extents()[0] + zeros.outputs;
    if (layer.adapter.a) ranks += layer.adapter.a.value.extents[0];
  }
  return {{.rows = outputs,
           .columns = group[0].weight.extents()[-1] + zeros.inputs,
           .margin = margin_for(ranks),
           .zero_rows = zeros.outputs,
           .zero_columns = zeros.inputs}};
}

/// Makes the weights slices of one matrix, if they can be.
inline void join_weights(layer_group& group, zero_padding zeros = {}) {
  const auto size = joined_size_of(group, zeros);
  const bool pads = zeros.outputs + zeros.inputs > 0;
  if (!size || (group.size() == 1 && size->margin == 0 && !pads)) return;
  const array& model = group[0].weight.plain.value;
  const array joined =
      allocate_joined(model.place(), model.type, {size->rows, size->columns}, size->margin);
  joined.memory->joined = *size;
  joined.memory->mark_scratch();  // any forward pass may write its margins
  if (pads) map_into(joined, formula::copy, 0.0F);
  i64 first = 0;
  for (linear_data& layer : group) {
    array& values = layer.weight.plain.value;
    const array own = sliced(sliced(joined, 0, first, values.extents[0]), 1, 0, values.extents[1]);
    assign(own, std::exchange(values, own));
    first += own.extents[0] + zeros.outputs;
  }
}

/// The matrix that `join_weights` made for just these layers, or nothing. It is found anew for each
/// pass, because the layers are the user's, who may have replaced a weight or an adapter since.
inline array joined_matrix_of(const layer_group& group, zero_padding zeros) {
  const auto size = joined_size_of(group, zeros);
  const array& first = group[0].weight.plain.value;
  if (!size || first.memory->joined != *size) return {};
  const auto stride =
      static_cast<i64>(first.memory->bytes()) / size_of(first.type) / (size->rows + size->margin);
  i64 row = 0;
  for (const linear_data& layer : group) {
    const array& own = layer.weight.plain.value;
    if (own.memory != first.memory || own.offset != row * stride || own.strides != shape{stride, 1})
      return {};
    row += own.extents[0] + zeros.outputs;
  }
  return sliced(sliced(first, 0, 0, size->rows), 1, 0, size->columns);
}

/// Whether a projection can have the group's weights as one matrix with these zeros.
inline bool takes_padding(const layer_group& group, zero_padding zeros) {
  const auto quantized = [](const linear_data& layer) { return layer.weight.packed != nullptr; };
  return std::ranges::all_of(group, quantized) || joined_matrix_of(group, zeros);
}

}  // namespace berth::detail
