// Grouped GEMM: each expert's rows times its matrix, as one call of BLAS for all experts.
//
// A CPU reads each expert's number of rows when the call runs. cuBLAS takes sizes only from the
// host, but addresses from the device: so there every GEMM has one block of rows.
#pragma once

#include <berth/detail/backend/kernels/experts.hpp>
#include <berth/detail/backend/multiply.hpp>
#include <berth/nn/detail/decoding_state.hpp>
#include <berth/nn/detail/dispatch.hpp>
#include <berth/nn/detail/layer_data.hpp>
#include <berth/quant/quantized.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

class grouped_gemm {
 public:
  /// A `scratch_bytes` of 0 stands for the device's default.
  grouped_gemm(dispatch rows, std::size_t scratch_bytes, const pass_context& pass)
      : rows_(std::move(rows)),
        decoding_(decoding_state::of(pass)),
        padded_(rows_.place().tuning().experts.most_block_rows > 0),
        scratch_bytes_(static_cast<i64>(std::min<std::size_t>(
            scratch_bytes > 0 ? scratch_bytes : rows_.place().tuning().experts.scratch_bytes,
            std::size_t{1} << 60))) {}

  const dispatch& rows() const { return rows_; }

  /// y = x W' for a stack W of [experts, out, in]. With `back`, y = x W.
  BERTH_LAZY void multiply(const gradient_buffer& y, const array& x, const weight_data& w,
                           bool back) const {
    if (rows_.rows() == 0) return;
    if (!w.packed && w.plain.value.type == x.type)
      return multiply_stack(y, x, w.plain.value, back, -1);
    if (!back && reads_codes(w))
      return decoding_->multiply(y.data, y.accumulate, x, {&w, 1}, &rows_);
    // The result is cut by columns, so that no sum is rounded twice. Blocks cannot be told apart by
    // slot on the host, so with them a part has those columns of all slots.
    const i64 depth = x.extents[1], width = y.data.extents[1];
    const i64 room = scratch_bytes_ / size_of(x.type) / round_up(depth, 8);
    const i64 slots =
        padded_ ? rows_.slots() : std::clamp<i64>(room / round_up(width, 8), 1, rows_.slots());
    const i64 columns = part_of(width, room / slots);
    // Its size does not fall as the batch grows, so a plan for the largest holds for all.
    const i64 whole = rows_.slots() * round_up(width, 8);
    const array scratch =
        allocate(rows_.place(), x.type,
                 {larger(slots * columns, smaller(room, whole)) * round_up(depth, 8)});
    for (i64 slot = 0; slot < rows_.slots(); slot += slots) {
      for (i64 first = 0; first < width; first += columns) {
        const i64 count = smaller(columns, width - first);
        const array part =
            unpack(scratch, w, slot, smaller(slots, rows_.slots() - slot),
                   back ? window{0, first, depth, count} : window{first, 0, count, depth});
        multiply_stack({sliced(y.data, 1, first, count), y.accumulate}, x, part, back, slot);
      }
    }
  }

  /// Each expert's dy' x, into a float [experts, out, in] with dense rows.
  BERTH_LAZY void weight_gradient(const gradient_buffer& dw, const array& dy,
                                  const array& x) const {
    if (padded_) return sum_over_blocks(dw, dy, x);
    issue({.a = operand_of(dy, dy.read(), true),
           .b = operand_of(x, x.read(), false),
           .c = operand_of(dw.data, dw.data.write(), false),
           .m = dy.extents[1],
           .n = x.extents[1],
           .k = rows_.rows(),
           .batch = rows_.experts(),
           .beta = dw.beta(),
           .sizes_are_depths = true},
          -1);
  }

 private:
  struct window {
    i64 top, left, rows, columns;
  };

  /// Whether the kernel for few rows multiplies with the codes, so that nothing is dequantized.
  bool reads_codes(const weight_data& w) const {
    return decoding_ != nullptr && w.packed && w.packed->uniform &&
           rows_.tokens() <= rows_.place().tuning().decoding.quantized_rows;
  }

  /// Even parts of at most `most`, or of 8. All but the last are multiples of 8.
  static i64 part_of(i64 whole, i64 most) {
    const i64 parts = divide_up(whole, larger<i64>(most / 8 * 8, 8));
    return round_up(divide_up(whole, parts), 8);
  }

  /// Rows have no batch stride, and a stack has that of its matrices.
  static gemm_operand operand_of(const array& x, view first, bool flipped) {
    return {first, x.strides[-2], x.rank() == 3 ? x.strides[0] : 0, flipped};
  }

  BERTH_LAZY array unpack(const array& scratch, const weight_data& w, i64 first_slot, i64 slots,
                          window part) const {
    const shape extents{slots, part.rows, round_up(part.columns, 8)};
    const array out = reshaped(sliced(scratch, 0, 0, extents.elements()), extents);
    const array stacked = reshaped(out, {slots * part.rows, extents[2]});
    const stack_window own{rows_.table().expert_in + first_slot,
                           slots,
                           part.top,
                           part.left,
                           {part.rows, part.columns}};
    if (w.packed) {
      w.packed->kernels.dequantize(stacked, *w.packed, own);
    } else {
      launch(rows_.place(), copy_experts_kernel{w.plain.value.read(), w.extents()[1],
                                                w.extents()[2], own, stacked.write_rows()});
    }
    return sliced(out, 2, 0, part.columns);
  }

  /// `first_slot` is as in `expert_addresses_kernel`.
  BERTH_LAZY void multiply_stack(const gradient_buffer& y, const array& x, const array& stack,
                                 bool back, i64 first_slot) const {
    const i64 matrices = stack.extents[0];
    const i64 share = first_slot < 0 ? rows_.rows() : rows_.rows() * matrices / rows_.slots();
    issue({.a = operand_of(x, x.read(), false),
           .b = operand_of(stack, stack.read(), !back),
           .c = operand_of(y.data, y.data.write(), false),
           .m = padded_ ? rows_.block() : share,
           .n = y.data.extents[1],
           .k = x.extents[1],
           .batch = padded_ ? rows_.rows() / rows_.block() : matrices,
           .beta = y.beta()},
          first_slot);
  }

  BERTH_LAZY void issue(gemm_call call, i64 first_slot) const {
    const auto walk = [](const gemm_operand& x) {
      return expert_addresses_kernel::walk{x.data, x.batch_stride == 0 ? x.stride : 0,
                                           x.batch_stride};
    };
    const array list =
        allocate(rows_.place(), dtype::i64, {4, gemm_call::list_stride(call.batch, !padded_)});
    const view start = list.write();
    const expert_addresses_kernel kernel{
        rows_.table(),     walk(call.a),
        walk(call.b),      walk(call.c),
        call.batch,        first_slot,
        start.as<void*>(), padded_ ? nullptr : start.as<i64>() + 3 * call.batch};
    launch(rows_.place(), kernel);
    call.addresses = kernel.addresses;
    call.sizes = kernel.sizes;
    launch_gemm(rows_.place(), call);
  }

  /// GEMMs in a batch may not add to one matrix, so each block first gets its own.
  BERTH_LAZY void sum_over_blocks(const gradient_buffer& dw, const array& dy,
                                  const array& x) const {
    const i64 out = dy.extents[1], in = x.extents[1], blocks = rows_.rows() / rows_.block();
    const i64 row_floats = larger<i64>(rows_.most_blocks(), 1) * in;
    const i64 room = larger<i64>(scratch_bytes_ / 4, 8 * row_floats);
    const i64 step = part_of(out, room / row_floats);
    const array scratch = allocate(rows_.place(), dtype::f32, {smaller(room, out * row_floats)});
    const auto by_block = [&](array matrix) {
      matrix.extents = {blocks, rows_.block(), matrix.extents[1]};
      matrix.strides = {rows_.block() * matrix.strides[0], matrix.strides[0], 1};
      return matrix;
    };
    for (i64 top = 0; top < out; top += step) {
      const i64 count = smaller(step, out - top);
      const array terms = reshaped(sliced(scratch, 0, 0, blocks * count * in), {blocks, count, in});
      multiply_into(terms, transposed(by_block(sliced(dy, 1, top, count))), by_block(x));
      launch(rows_.place(),
             sum_blocks_kernel{.table = rows_.table(),
                               .terms = terms.read(),
                               .blocks = blocks,
                               .matrix = {count, in},
                               .sums = {sliced(dw.data, 1, top, count).write(), dw.data.strides[1]},
                               .expert_stride = dw.data.strides[0],
                               .accumulate = dw.accumulate});
    }
  }

  dispatch rows_;
  decoding_state* decoding_;
  bool padded_;
  i64 scratch_bytes_;
};

}  // namespace berth::detail
