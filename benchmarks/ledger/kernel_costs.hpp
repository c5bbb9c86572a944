// What each kernel of training and decoding reads, writes and multiplies. A kernel that is not here
// stops the ledger. The decoding kernels count each read, whichever block makes it. In the others
// an operand counts once for each direction, also where a block passes over its row again.
//
// To count a kernel's instructions too, add its loop to main_loops.hpp, and say in
// tests/ledger/test_instructions.py how to find that loop.
#pragma once

#include <berth/detail/backend/cuda/decoding_plans.hpp>
#include <berth/detail/backend/kernels/adapters.hpp>
#include <berth/detail/backend/kernels/attention.hpp>
#include <berth/detail/backend/kernels/cache.hpp>
#include <berth/detail/backend/kernels/convolution.hpp>
#include <berth/detail/backend/kernels/delta_rule.hpp>
#include <berth/detail/backend/kernels/divergence.hpp>
#include <berth/detail/backend/kernels/epilogue.hpp>
#include <berth/detail/backend/kernels/experts.hpp>
#include <berth/detail/backend/kernels/few_rows.hpp>
#include <berth/detail/backend/kernels/index.hpp>
#include <berth/detail/backend/kernels/layers.hpp>
#include <berth/detail/backend/kernels/map.hpp>
#include <berth/detail/backend/kernels/optimizer.hpp>
#include <berth/detail/backend/kernels/quantize.hpp>
#include <berth/detail/backend/kernels/reduce.hpp>
#include <berth/detail/backend/kernels/rows.hpp>
#include <berth/detail/backend/kernels/sample.hpp>
#include <berth/detail/backend/kernels/split_loss.hpp>

#include "main_loops.hpp"
#include "timed_gpu.hpp"

namespace ledger::costs {

using namespace berth::detail;
using berth::dtype;

inline view first_of(view x) { return x; }
inline view first_of(matrix_view x) { return x.first; }

/// `elements` of each operand that is there.
template <class... Operands>
double traffic(i64 elements, const Operands&... operands) {
  return ((operands ? bytes_of(elements, first_of(operands).type) : 0) + ...);
}

inline i64 all(grid size) { return size.rows * size.columns; }
inline double words(i64 count) { return bytes_of(count, dtype::f32); }
inline double entries(i64 count) { return static_cast<double>(count) * sizeof(sort_entry); }

inline constexpr i64 warp_lanes = 32;

/// The warp instructions for so many trips of single threads.
inline double issued(loops::main_loop loop, i64 trips) {
  return loop.instructions * static_cast<double>(divide_up(trips, warp_lanes));
}

template <class V>
work cost(const map_kernel<V>& k) {
  work out;
  for (const auto& operand : k.operands) {
    // What is broadcast is read once.
    i64 elements = operand.column_stride == 0 ? 1 : k.size.columns;
    for (int axis = 0; axis < k.axes; ++axis)
      elements *= operand.strides[axis] == 0 ? 1 : k.extents[axis];
    out.bytes += traffic(elements, operand.data);
  }
  return out;
}

inline work cost(const random_kernel& k) { return {traffic(k.count, k.out)}; }
inline work cost(const reduce_rows_kernel<float>& k) {
  return {traffic(k.plan.outer * k.plan.length, k.plan.in) + traffic(k.extent().rows, k.plan.out)};
}

inline work cost(const reduce_columns_kernel<float>& k) {
  const i64 lines = k.plan.outer * k.plan.inner;
  return {traffic(lines * k.plan.length, k.plan.in) + traffic(lines * k.plan.parts, k.plan.out)};
}

// Layers

inline double traffic(i64 elements, const dropped_copies& dropped) {
  return dropped.count * traffic(elements, dropped.copies[0].to);
}

inline work cost(const rms_norm_kernel& k) {
  return {traffic(all(k.size), k.x, k.y, k.copy, k.added) + traffic(all(k.size), k.dropped) +
          traffic(k.size.columns, k.weight)};
}
inline work cost(const rms_norm_backward_kernel& k) {
  return {traffic(all(k.size), k.x, k.dy, k.dx, k.added, view{k.weight_terms, dtype::f32}) +
          traffic(k.size.columns, k.weight)};
}
inline work cost(const rotary_table_kernel& k) { return {traffic(2 * all(k.size), k.table)}; }
inline work cost(const rope_kernel& k) {
  return {traffic(2 * all(k.size), k.x, k.y) + words(2 * k.table_rows * k.size.columns)};
}
inline work cost(const swiglu_kernel& k) {
  return {traffic(all(k.size), k.gate, k.up, k.y) + traffic(all(k.size), k.dropped)};
}
inline work cost(const swiglu_backward_kernel& k) {
  return {traffic(all(k.size), k.gate, k.up, k.dy, k.d_gate, k.d_up, k.y) +
          traffic(all(k.size), k.dropped)};
}
inline work cost(const dropout_kernel& k) {
  return {traffic(all(k.size), k.x) + traffic(all(k.size), k.dropped)};
}

inline work cost(const stack_adapters_kernel& k) {
  work out{traffic(k.depth * k.inputs, k.a, k.second_a) +
           traffic(k.outputs * k.depth, k.b, k.second_b)};
  for (const auto& source : k.sources)
    out.bytes += words(source.place.rank * (k.inputs + source.place.outputs));
  return out;
}
inline work cost(const dropped_product_kernel& k) {
  i64 ranks = 0;
  for (const auto& term : k.terms) ranks += term.place.rank;
  return {.bytes = (k.accumulate ? 2 : 1) * traffic(k.rows * k.columns, k.dx) +
                   traffic(ranks * (k.rows + k.columns), k.a),
          .plain_flops = 2 * static_cast<double>(k.rows * k.columns * ranks)};
}

/// The lengths are on the device, so the padding counts as if it were real on both sides.
inline work cost(const pad_sequences_kernel& k) {
  work out;
  for (const auto& each : k.operands)
    out.bytes += traffic(k.extent().rows * each.span, each.packed, each.padded);
  return out;
}
/// It reads the visible half of the scores and writes that back, which counts as all of them once.
inline work cost(const attention_softmax_kernel& k) {
  return {traffic(all(k.size), k.scores, k.probabilities, k.d_probabilities, k.d_scores)};
}

inline work cost(const quantize_kernel& k) { return {traffic(k.count, k.in)}; }
inline work cost(const quantize_scales_kernel& k) { return {words(k.count)}; }

/// The codes and scales of a matrix.
inline double stored_bytes(const nibble_codes& from, i64 rows, i64 columns) {
  return bytes_of(rows * columns / 2, dtype::u8) +
         traffic(rows * columns / from.block, from.scales);
}
/// Their scales are too few to count.
inline double stored_bytes(const byte_codes& /*from*/, i64 rows, i64 columns) {
  return bytes_of(rows * columns, dtype::u8);
}

inline double stored_bytes(const affine_codes& from, i64 rows, i64 columns) {
  const i64 groups = rows * smaller(from.groups, divide_up(columns, from.group));
  return bytes_of(rows * columns * from.bits / 8 + (from.zeros != nullptr ? groups : 0),
                  dtype::u8) +
         traffic(groups, from.scales);
}
inline double stored_bytes(const coded_matrix& from, i64 rows, i64 columns) {
  return from.visit([&](const auto& codes) { return stored_bytes(codes, rows, columns); });
}

inline work cost(const dequantize_kernel& k) {
  using plan = dequantize_plan;
  const grid size = k.extent();
  work out{traffic(all(size), k.out) + stored_bytes(k.from, size.rows, size.columns)};
  if (!plan::takes_flat(k) && !plan::takes(k)) return out;
  const loops::main_loop loop = plan::takes_flat(k)                        ? loops::flat
                                : k.from.coding == weight_coding::indexed4 ? loops::indexed
                                                                           : loops::windowed;
  out.blocks = k.window.slots * plan::blocks_per_slot(k);
  out.instructions = issued(loop, out.blocks * plan::threads);
  return out;
}

// Experts. Which rows are padding is known only on the device, so all count as real.

inline work cost(const route_kernel& k) {
  return {traffic(all(k.extent()), k.logits) + words(all(k.extent()))};
}
inline work cost(const route_backward_kernel& k) { return {words(3 * all(k.extent()))}; }
inline work cost(const balance_kernel& k) { return {words(2 * k.size.tokens * k.size.experts)}; }
inline work cost(const dispatch_kernel& k) { return {words(4 * k.choices + k.extent().rows)}; }
inline work cost(const dispatch_offsets_kernel& k) { return {words(2 * k.runs * k.table.experts)}; }
inline work cost(const combine_kernel& k) {
  return {traffic(all(k.size) * k.size.depth, k.rows) + traffic(all(k.size), k.added, k.y)};
}
inline work cost(const expert_addresses_kernel& k) { return {words(6 * k.products)}; }
inline work cost(const copy_experts_kernel& k) { return {traffic(all(k.extent()), k.from, k.out)}; }
inline work cost(const sum_blocks_kernel& k) {
  return {(k.accumulate ? 2 : 1) * words(all(k.extent())) + words(k.blocks * all(k.matrix))};
}
inline work cost(const expert_gate_kernel& k) { return {traffic(all(k.size), k.gate, k.up, k.y)}; }
inline work cost(const expert_gate_backward_kernel& k) {
  return {2 * traffic(all(k.size), k.gate, k.up, k.y)};
}

// Recurrent layers. An operand counts once for each block that reads it.

inline i64 inputs_of(const convolution_problem& p) { return p.table.tokens * p.channels; }
/// With the tokens that a thread reads on one side of its span.
inline i64 with_halo(const convolution_problem& p, int sides) {
  return inputs_of(p) + all(p.spans()) * sides * (convolution_problem::most_taps - 1);
}
inline work cost(const convolution_kernel& k) {
  return {traffic(with_halo(k.problem, 1), k.problem.x) + traffic(inputs_of(k.problem), k.y)};
}
inline work cost(const convolution_backward_kernel& k) {
  const convolution_problem& p = k.problem;
  return {traffic(with_halo(p, 2), p.x) + traffic(with_halo(p, 1), k.dy) +
          traffic(inputs_of(p), k.dx) +
          traffic(convolution_problem::most_taps * all(p.spans()), view{k.weight_terms})};
}
inline work cost(const convolution_state_kernel& k) {
  return {words((1 + k.states.copies) * k.problem.table.sequences * k.states.size) +
          traffic(all(k.extent()), k.problem.x, k.y)};
}
inline work cost(const delta_gates_kernel& k) {
  return {traffic(all(k.size), k.a, k.b, k.da, k.db) + (k.da ? 4 : 2) * words(all(k.size))};
}

/// The elements of the delta rule's operands, and the multiply-adds of its GEMMs, for one head.
struct delta_counts {
  explicit delta_counts(const delta_problem& p)
      : keys(p.table.tokens * p.key_size),
        values(p.table.tokens * p.value_size),
        mixing(p.table.tokens * smaller<i64>(tile_size, 8 * p.table.tokens / p.table.chunks)),
        states((p.table.chunks - p.table.sequences) * p.key_size * p.value_size),
        by_keys(p.table.chunks * tile_size * tile_size * p.key_size),
        by_values(p.table.chunks * tile_size * tile_size * p.value_size),
        by_state(p.table.chunks * tile_size * p.key_size * p.value_size) {}

  i64 keys, values, mixing, states, by_keys, by_values, by_state;
};

/// A block fills a multiprocessor, and gets only that one's share of the bandwidth and the FLOPs.
inline work in_tiles(const delta_problem& p, grid tasks, i64 elements, i64 multiply_adds,
                     double more_bytes = 0) {
  require(p.v.first.type != dtype::f32,
          "the ledger counts the delta rule only on the tensor cores");
  work out{.bytes = traffic(elements, p.v) + words(2 * p.table.tokens * p.heads) + more_bytes,
           .tensor_flops = 2 * static_cast<double>(multiply_adds),
           .blocks = tasks.rows};
  out.least_seconds = (out.seconds() - seconds_per_launch) *
                      static_cast<double>(round_up(tasks.rows, multiprocessors)) /
                      static_cast<double>(tasks.rows);
  return out;
}
inline work cost(const delta_prepare_kernel& k) {
  const delta_problem& p = k.problem;
  const delta_counts n(p);
  work out = in_tiles(p, k.extent(), 2 * (p.key_heads * n.keys + p.heads * n.mixing),
                      2 * p.key_heads * n.by_keys);
  out.plain_flops = static_cast<double>(p.heads * n.mixing * tile_size);  // the inverse
  return out;
}
inline work cost(const delta_scan_kernel& k) {
  const delta_problem& p = k.problem;
  const delta_counts n(p);
  const i64 sides = k.out ? 2 : 1;
  const i64 slots = k.states.copies + (k.states.resumed != nullptr ? 1 : 0);
  return in_tiles(p, k.extent(),
                  p.heads * (sides * p.value_tiles() * (n.keys + n.mixing) + 2 * n.values +
                             (k.out ? 0 : n.states)),
                  p.heads * ((sides + 1) * n.by_state + sides * n.by_values),
                  words(slots * p.table.sequences * k.states.size));
}
inline work cost(const delta_scan_backward_kernel& k) {
  const delta_problem& p = k.problem;
  const delta_counts n(p);
  return in_tiles(p, k.extent(),
                  p.heads * (2 * p.value_tiles() * (n.keys + n.mixing) + 2 * n.values + n.states),
                  p.heads * (3 * n.by_state + 2 * n.by_values));
}
/// A block passes over its own tiles several times, within microseconds. That counts once.
inline work cost(const delta_gradients_kernel& k) {
  const delta_problem& p = k.problem;
  const delta_counts n(p);
  return in_tiles(p, k.extent(), 4 * p.key_heads * n.keys + p.heads * (5 * n.values + 2 * n.states),
                  6 * p.key_heads * n.by_keys + p.heads * (3 * n.by_state + 2 * n.by_values),
                  words(2 * p.table.tokens * p.heads));
}

// The embedding and the loss

inline work cost(const check_indices_kernel& k) { return {traffic(k.count, k.index)}; }
inline work cost(const find_suspects_kernel& k) { return {traffic(k.count, k.index)}; }
inline work cost(const gather_kernel& k) { return {traffic(all(k.extent()), k.x, k.out)}; }
inline work cost(const scatter_sorted_kernel& k) {
  return {traffic(all(k.extent()), k.plan.from, k.plan.to, k.plan.to)};
}
inline work cost(const sort_keys_kernel& k) { return {entries(all(k.in.size))}; }
inline work cost(const segment_top_k_kernel& k) {
  return {entries(k.in.size.rows * k.entries_per_row())};
}
inline work cost(const gather_rows_kernel& k) { return {traffic(all(k.size), k.from, k.to)}; }
inline work cost(const scatter_add_rows_kernel& k) {
  return {traffic(k.rows * k.columns, k.from, k.to, k.to)};
}
/// In a step the factor is 1, and the kernel reads nothing else.
inline work cost(const scale_rows_kernel& k) { return {words(k.extent().rows)}; }
inline work cost(const prepare_labels_kernel& k) { return {words(5 * k.tokens)}; }
inline work cost(const select_tokens_kernel& k) { return {words(2 * k.tokens)}; }
inline work cost(const total_loss_kernel& k) { return {words(k.tokens)}; }
inline work cost(const row_pass_kernel& k) {
  return {traffic(all(k.extent()), k.logits, k.gradient)};
}
/// Two long rows for each block outgrow the L2 cache, so every stage reads them again.
inline work cost(const divergence_kernel& k) {
  const i64 count = all(k.extent());
  const double reads = k.stage == divergence_stage::all ? 3 : 1;
  return {reads * traffic(count, k.student.logits, k.teacher.logits) +
          traffic(count, k.student.gradient) +
          (k.hard_share != 0 ? traffic(count, k.hard.logits) : 0)};
}
inline work cost(const label_logits_kernel& k) {
  return {traffic(all(k.extent()), k.chunk.hidden, k.chunk.weight)};
}
inline work cost(const exp_gemm_kernel& k) {
  if (k.only_to_redo) return {};  // it returns at once unless a row has overflowed
  const epilogue_chunk& chunk = k.chunk;
  return {.bytes = traffic((chunk.rows + k.columns) * chunk.depth, chunk.hidden) +
                   traffic(chunk.rows * k.columns, chunk.e) + words(2 * k.extent().rows),
          .tensor_flops = 2 * static_cast<double>(chunk.rows * k.columns * chunk.depth)};
}
inline work cost(const overflow_guard_kernel& k) { return {words(all(k.extent()))}; }
inline work cost(const finish_epilogue_kernel& k) {
  return {traffic(all(k.extent()), k.chunk.product, k.chunk.weight, k.d_hidden) +
          2 * traffic(all(k.extent()), k.scaled_hidden) +
          words(k.chunk.rows * divide_up(k.chunk.classes, epilogue_tile))};
}
inline work cost(const share_offsets_kernel& k) { return {words(k.rows * (k.shards + 3))}; }
inline work cost(const summarise_epilogue_kernel& k) {
  return {words(all(k.extent()) + 3 * k.chunk.rows)};
}
inline work cost(const merge_shards_kernel& k) {
  return {words(k.rows * ((k.epilogue ? 3 : 7) * k.shards + 14))};
}
inline work cost(const summarise_shard_kernel& k) {
  return {traffic(all(k.extent()), k.own.logits)};
}
inline work cost(const shard_gradient_kernel& k) {
  return {traffic(all(k.extent()), k.own.logits, k.own.gradient)};
}

// Decoding

/// Each tile of outputs reads all of x, and each pass over a group's rows reads its weights. Which
/// experts have rows is known only on the device, so every slot counts as having all tokens.
inline work cost(const few_rows_kernel& k) {
  using plan = few_rows_plan;
  require(plan::takes(k) && k.x.first.type != dtype::f32,
          "the ledger counts few rows only on the tensor cores");
  const plan cut = plan::of(k, true);
  const i64 passes = k.groups() * divide_up(k.rows, plan::tensor_core_rows);
  const i64 rows = k.groups() * k.rows, outputs = k.tiles(1);
  double stored = 0;
  for (const few_rows_weight& w : std::span(k.weights, static_cast<std::size_t>(k.count)))
    stored += stored_bytes(w.codes, w.outputs, k.inputs);
  const loops::main_loop loop = loops::few_rows.at(static_cast<std::size_t>(k.coding) - 1);
  return {.bytes = static_cast<double>(passes) * stored +
                   traffic(cut.tiles * rows * k.inputs, k.x) +
                   (k.accumulate ? 2 : 1) * traffic(rows * outputs, k.y),
          .tensor_flops = 2 * static_cast<double>(rows * outputs * k.inputs),
          .instructions = issued(loop, passes * cut.tiles * cut.across * cut.steps * warp_lanes),
          .blocks = cut.blocks};
}
inline work cost(const cache_store_kernel& k) {
  return {traffic(all(k.extent()), k.k, k.cache.first)};
}
inline work cost(const cache_attention_kernel& k) {
  using plan = cache_attention_plan;
  require(plan::takes(k),
          "the ledger counts attention only for head sizes that are multiples of 8");
  const plan cut = plan::of(k);
  const i64 d = k.cache.size, keys = k.keys * k.cache.key_heads * cut.passes;
  const i64 results = k.count * k.heads * k.splits;
  return {.bytes = traffic(2 * keys * d, k.cache.first) + traffic(results * d, k.q) +
                   2 * traffic(k.count * k.cache.key_heads * d, k.k, k.v) +
                   (k.splits == 1 ? traffic(results * d, k.out) : words(results * (d + 1))),
          .plain_flops = 4 * static_cast<double>(k.keys * k.heads * d),
          .instructions = issued(cut.heads == 4 ? loops::four_heads : loops::eight_heads,
                                 divide_up(keys * cut.lanes, plan::keys_in_flight)),
          .blocks = k.extent().rows * cut.passes};
}
inline work cost(const merge_splits_kernel& k) {
  const auto cut = merge_splits_plan::of(k);
  const i64 packs = k.size.rows * divide_up(k.size.columns, 8);
  return {.bytes = words(packs * k.size.depth * (8 + 1)) + traffic(all(k.size), k.out),
          .instructions = issued(loops::merge, packs * round_up(k.size.depth, cut.lanes)),
          .blocks = cut.blocks};
}
inline work cost(const sample_kernel& k) {
  work out{.blocks = k.rows * sample_plan::of(k, true).cluster};
  const auto pass = [&](loops::main_loop loop, int times) {
    out.bytes += times * traffic(all(k.extent()), k.logits);
    out.instructions += times * issued(loop, k.rows * divide_up(k.vocabulary, 8));
  };
  pass(loops::argmax, 1);
  pass(loops::softmax_sum, 1);
  if (k.sharpness == 0) return out;
  pass(loops::histogram, (k.top_k > 0 ? 3 : 0) + (k.top_p < 1 ? 3 : 0));
  pass(loops::gumbel_max, 1);
  return out;
}

// The optimizer

inline work cost(const gradient_squares_kernel& k) { return {words(all(k.extent()))}; }
inline work cost(const scale_gradients_kernel& k) { return {2 * words(all(k.extent()))}; }
/// It reads the gradient, and reads and writes a float weight and both moments.
inline work cost(const adamw_kernel& k) { return {7 * words(all(k.extent()))}; }

/// A kernel whose `cost` gives no blocks runs in the generic skeleton.
template <class Kernel>
work launch_of(const Kernel& kernel) {
  work out = cost(kernel);
  if (out.blocks > 0) return out;
  const grid size = kernel.extent();
  const i64 packs = size.rows * divide_up(size.columns, 8);
  out.blocks = Kernel::by_row ? size.rows : divide_up(packs, max_threads_of<Kernel>);
  return out;
}

template <kind Kind, class... Kernels>
void count_as(backend& record) {
  ((record.launchers[key_of<Kernels>()] =
        [](device& target, const void* kernel) {
          static_cast<timed_gpu&>(target).count(Kind, Kernels::name,
                                                launch_of(*static_cast<const Kernels*>(kernel)));
        }),
   ...);
}

/// CUB's merge sort: one launch sorts the tiles, and each doubling takes a partition and a merge.
inline void count_merge_sort(device& target, const void* kernel) {
  constexpr i64 tile = 1024;
  const i64 count = all(static_cast<const sort_rows_kernel*>(kernel)->size);
  work pass{2 * entries(count)};
  pass.blocks = divide_up(count, tile);
  auto& counter = static_cast<timed_gpu&>(target);
  counter.count(kind::elementwise, sort_rows_kernel::name, pass);
  for (i64 sorted = tile; sorted < count; sorted *= 2) {
    counter.count(kind::elementwise, "sort partitions", {});
    counter.count(kind::elementwise, sort_rows_kernel::name, pass);
  }
}

/// Lists launchers that enter each kernel in its counting device's account.
inline void count_kernels(backend& record) {
  count_as<kind::elementwise, map_kernel<float>, map_kernel<i64>, random_kernel,
           reduce_rows_kernel<float>, rms_norm_kernel, rms_norm_backward_kernel,
           rotary_table_kernel, rope_kernel, swiglu_kernel, swiglu_backward_kernel, dropout_kernel,
           pad_sequences_kernel, attention_softmax_kernel, quantize_kernel, quantize_scales_kernel,
           check_indices_kernel, gather_rows_kernel, gradient_squares_kernel,
           scale_gradients_kernel, adamw_kernel>(record);
  count_as<kind::base, few_rows_kernel>(record);
  count_as<kind::attention, cache_store_kernel, cache_attention_kernel, merge_splits_kernel>(
      record);
  count_as<kind::attention, delta_prepare_kernel, delta_scan_kernel, delta_scan_backward_kernel,
           delta_gradients_kernel>(record);
  count_as<kind::elementwise, convolution_kernel, convolution_backward_kernel,
           convolution_state_kernel, delta_gates_kernel>(record);
  count_as<kind::elementwise, sample_kernel, find_suspects_kernel, gather_kernel,
           scatter_sorted_kernel, sort_keys_kernel, segment_top_k_kernel>(record);
  record.launchers[key_of<sort_rows_kernel>()] = count_merge_sort;
  count_as<kind::elementwise, reduce_columns_kernel<float>, route_kernel, route_backward_kernel,
           balance_kernel, dispatch_kernel, dispatch_offsets_kernel, combine_kernel,
           expert_addresses_kernel, expert_gate_kernel, expert_gate_backward_kernel>(record);
  count_as<kind::lora, stack_adapters_kernel, dropped_product_kernel, sum_blocks_kernel>(record);
  count_as<kind::dequantizing, dequantize_kernel, copy_experts_kernel>(record);
  count_as<kind::loss, scatter_add_rows_kernel, scale_rows_kernel, prepare_labels_kernel,
           select_tokens_kernel, total_loss_kernel, row_pass_kernel, label_logits_kernel,
           exp_gemm_kernel, overflow_guard_kernel, finish_epilogue_kernel, share_offsets_kernel,
           summarise_epilogue_kernel, merge_shards_kernel, summarise_shard_kernel,
           shard_gradient_kernel, divergence_kernel>(record);
}

}  // namespace ledger::costs
