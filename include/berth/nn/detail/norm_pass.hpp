// RMSNorm and RoPE on arrays: [rows, columns] or [tokens, heads, columns], where only the first
// axis may have gaps.
#pragma once

#include <berth/detail/backend/kernels/layers.hpp>
#include <berth/detail/backend/reduce.hpp>
#include <berth/nn/detail/layer_data.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

inline i64 heads_in(const array& x) { return x.rank() == 3 ? x.extents[1] : 1; }

class norm_pass {
 public:
  /// Checks the weight against an `input` of that shape, and appends it to the node's `origins`.
  BERTH_LAZY norm_pass(const norm_data& norm, const shape& input, node_inputs& origins)
      : weight_(as_dense(norm.weight.value)),
        epsilon_(norm.epsilon),
        offset_(norm.offset),
        input_(origins.size()) {
    require(input.rank() >= 1 && norm.weight.value.extents == shape{input[-1]},
            "rms_norm: a weight of shape ", norm.weight.value.extents,
            " does not fit the last axis of ", input);
    origins.push_back(norm.weight.origin);
  }

  /// What the same pass over x may do besides.
  struct extras {
    array copy{};   ///< gets x
    array added{};  ///< is added to y
    dropped_copies dropped{};
  };

  BERTH_LAZY void forward(const array& y, const array& x, const extras& more) {
    rms_norm_kernel kernel;
    kernel.x = x.read_rows();
    kernel.weight = (*weight_).read();
    kernel.added = more.added.read_rows();
    kernel.y = y.write_rows();
    kernel.copy = more.copy.write_rows();
    kernel.dropped = more.dropped;
    kernel.heads = heads_in(x);
    kernel.size = size_of(x);
    kernel.epsilon = epsilon_;
    kernel.offset = offset_;
    launch(x.place(), kernel);
    x_ = x;
  }

  void forward_in_place(const array& x) {
    const array copy = recording() ? allocate_like(x) : array{};
    forward(x, x, {.copy = copy});
    x_ = copy;
  }

  bool wants_gradient(const gradient_sink& inputs) const { return inputs.wants(input_); }

  /// dx = `added` + what dy gives. Both may be absent, and dx may be either of the others.
  BERTH_LAZY void backward(gradient_sink& inputs, const array& dx, const array& dy,
                           const array& added = {}) {
    const array x = x_.take();
    const grid size = size_of(x);
    const array terms = wants_gradient(inputs)
                            ? allocate(x.place(), dtype::f32, {size.rows, size.columns})
                            : array{};
    launch(x.place(), rms_norm_backward_kernel{.x = x.read_rows(),
                                               .weight = (*weight_).read(),
                                               .dy = dy.read_rows(),
                                               .dx = dx.write_rows(),
                                               .added = added.read_rows(),
                                               .weight_terms = terms.write().as<float>(),
                                               .heads = heads_in(x),
                                               .size = size,
                                               .epsilon = epsilon_,
                                               .offset = offset_});
    if (terms) inputs.add(input_, sum_to(terms, {size.columns}));
  }

  /// Backward for an x that is the node's first input. In a residual stream, this adds to the
  /// gradient that came around the block.
  void add_to_input(gradient_sink& inputs, const array& dy) {
    const gradient_buffer sum = inputs.wants(0) ? inputs.buffer(0) : gradient_buffer{};
    const array dx = sum.data ? as_rows(sum.data) : array{};
    backward(inputs, dx, dy, sum.accumulate ? dx : array{});
  }

 private:
  static grid size_of(const array& x) { return {x.extents[0] * heads_in(x), x.extents[-1], 2}; }

  saved weight_, x_;
  float epsilon_, offset_;
  std::size_t input_;
};

/// With a `size` of 0, any table will do, as it is not read.
inline void check_rotary_table(const shape& x, const shape& table, i64 size) {
  const int rank = x.rank();
  require(rank >= 2 && size >= 0 && size <= x[-1] && size % 2 == 0, "rope: a rotary size of ", size,
          " does not fit ", x,
          ", which is [..., tokens, heads, head size]; it must be even, and "
          "at most the head size");
  require(size == 0 || (table.rank() >= 1 && rank > table.rank() &&
                        table == appended(axes(x, rank - 1 - table.rank(), rank - 2), {size})),
          "rope: a table of shape ", table, " does not fit ", x, " with a rotary size of ", size);
}

/// `table` is dense. A `direction` of -1 rotates back, which is also the gradient. y may be x.
BERTH_LAZY inline void apply_rope(const array& y, const array& x, const array& table,
                                  float direction) {
  launch(x.place(), rope_kernel{.x = x.read_rows(),
                                .table = table.read().as<float>(),
                                .y = y.write_rows(),
                                .heads = heads_in(x),
                                .head_size = x.extents[-1],
                                .table_rows = leading(table.extents).elements(),
                                .direction = direction,
                                .size = {x.extents[0] * heads_in(x), table.extents[-1] / 2, 2}});
}

}  // namespace berth::detail
