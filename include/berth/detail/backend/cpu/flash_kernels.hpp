// Flash attention on a CPU device: the scores never leave a thread's cache.
#pragma once

#include <berth/detail/backend/cpu/flash_tiles.hpp>
#include <berth/detail/backend/kernels/attention.hpp>

namespace berth::detail {

/// A sequence, and where its tasks start among those of one KV head.
struct flash_sequence {
  sequence_span span;
  i64 first_block;  ///< forward, a task is a block of columns
  i64 first_split;  ///< backward, a task takes every `splits`-th block, and has its own dk and dv
  i64 splits;
};

/// What all passes know of their operands, which are [tokens, heads, size].
struct flash_problem {
  const flash_sequence* sequences;
  i64 count;
  i64 key_heads, group, size;
  attention_rule rule;
  matrix_view q, k, v, out;
  softmax_statistics* statistics;  ///< [queries, heads]
  float* lse;  ///< optional, in the same layout: forward writes it, and backward reads its gradient

  /// One block of a sequence's columns, for one KV head.
  struct block {
    const flash_problem& all;
    sequence_span span;
    i64 key_head, first_column;

    i64 columns() const {
      return smaller(flash_columns, span.length.queries * all.group - first_column);
    }
    key_range seen(i64 column) const {
      const i64 query = (first_column + column) / all.group;
      return all.rule.seen_from(query + span.length.keys - span.length.queries, span.length.keys);
    }
    i64 token(i64 column) const { return span.first.queries + (first_column + column) / all.group; }
    i64 head(i64 column) const {
      return key_head * all.group + (first_column + column) % all.group;
    }

    /// The function from a column to its row of `x`.
    auto rows_of(matrix_view x) const {
      return [this, x](i64 column) { return x.row(token(column)) + head(column) * all.size; };
    }
    i64 index(i64 column) const { return token(column) * all.key_heads * all.group + head(column); }
    softmax_statistics& statistics(i64 column) const { return all.statistics[index(column)]; }

    template <class Tiles>
    BERTH_SIMD key_range start(Tiles& tiles) const {
      return tiles.start(columns(), [this](i64 column) { return seen(column); }, rows_of(all.q));
    }

    template <class Tiles>
    BERTH_SIMD void load_keys(Tiles& tiles, i64 first, i64 end) const {
      const auto own = [this](matrix_view x) {
        return matrix_view{x.row(span.first.keys) + key_head * all.size, x.stride};
      };
      tiles.load_keys(first, smaller(flash_keys, end - first), own(all.k), own(all.v));
    }
  };

  /// The last sequence whose `start` is at most `at`.
  template <class Start>
  const flash_sequence& sequence_at(i64 at, Start start) const {
    return *(std::ranges::upper_bound(sequences, sequences + count, at, {}, start) - 1);
  }
};

/// Its loop is compiled for AVX-512 in every build, since a GEMM library's would be too.
template <class T>
struct flash_forward_kernel {
  BERTH_SHARED static constexpr const char* name = "flash attention";
  static constexpr bool by_row = true;
  flash_problem problem;
  i64 blocks;  ///< of one KV head

  grid extent() const { return {blocks * problem.key_heads, flash_columns, 1 << 10}; }

#ifndef __CUDA_ARCH__
  static constexpr cpu_isa narrowest_isa = isa_for<T>, widest_isa = cpu_isa::avx512;

  template <class Team>
  BERTH_SIMD void operator()(const Team& /*team*/, i64 task) const {
    // The last queries first, as they see the most keys.
    const i64 at = blocks - 1 - task % blocks;
    const flash_sequence& own = problem.sequence_at(at, &flash_sequence::first_block);
    const flash_problem::block block{problem, own.span, task / blocks,
                                     (at - own.first_block) * flash_columns};
    flash_tiles<T> tiles(problem.size, problem.rule, /*backward=*/false);
    const key_range keys = block.start(tiles);
    for (i64 first = keys.first; first < keys.end; first += flash_keys) {
      block.load_keys(tiles, first, keys.end);
      tiles.forward();
    }
    for (i64 c = 0; c < block.columns(); ++c) {
      const auto [peak, share] = block.statistics(c) = tiles.statistics(c);
      if (problem.lse != nullptr)
        problem.lse[block.index(c)] = share == 0 ? -infinity : peak - logf(share);
      tiles.store(c, block.rows_of(problem.out)(c), share);
    }
  }
#endif
};

/// Each split's terms of dk and dv: [splits, KV heads, keys, 2, padded head size].
struct flash_key_terms {
  float* first;
  i64 key_heads, keys, depth;

  float* of(i64 split, i64 key_head, i64 key) const {
    return first + ((split * key_heads + key_head) * keys + key) * 2 * depth;
  }
};

template <class T>
struct flash_backward_kernel {
  BERTH_SHARED static constexpr const char* name = "flash attention backward";
  static constexpr bool by_row = true;
  flash_problem problem;
  matrix_view d_out, dq;
  flash_key_terms terms;
  i64 splits;  ///< of all sequences

  grid extent() const { return {splits * problem.key_heads, flash_columns, 1 << 10}; }

#ifndef __CUDA_ARCH__
  static constexpr cpu_isa narrowest_isa = isa_for<T>, widest_isa = cpu_isa::avx512;

  template <class Team>
  BERTH_SIMD void operator()(const Team& /*team*/, i64 task) const {
    const i64 key_head = task / splits, stride = 2 * terms.depth;
    const flash_sequence& own = problem.sequence_at(task % splits, &flash_sequence::first_split);
    const i64 split = task % splits - own.first_split;
    float* sums = terms.of(split, key_head, own.span.first.keys);
    std::fill_n(sums, own.span.length.keys * stride, 0.0F);
    flash_tiles<T> tiles(problem.size, problem.rule, /*backward=*/true);
    for (i64 column = split * flash_columns; column < own.span.length.queries * problem.group;
         column += own.splits * flash_columns) {
      const flash_problem::block block{problem, own.span, key_head, column};
      const key_range keys = block.start(tiles);
      tiles.recall(
          block.rows_of(d_out), block.rows_of(problem.out),
          [&](i64 c) { return block.statistics(c); },
          [&](i64 c) { return problem.lse != nullptr ? problem.lse[block.index(c)] : 0; });
      for (i64 first = keys.first; first < keys.end; first += flash_keys) {
        block.load_keys(tiles, first, keys.end);
        tiles.backward(sums + first * stride, sums + first * stride + terms.depth, stride);
      }
      for (i64 c = 0; c < block.columns(); ++c) tiles.store(c, block.rows_of(dq)(c), 1);
    }
  }
#endif
};

/// Adds up the splits' terms, in a fixed order. A row is one key.
struct flash_sum_kernel {
  BERTH_SHARED static constexpr const char* name = "flash attention sums";
  static constexpr bool by_row = true;
  flash_problem problem;
  flash_key_terms terms;
  matrix_view dk, dv;

  grid extent() const { return {terms.keys, 2 * problem.key_heads * problem.size}; }

  template <class Team>
  void operator()(const Team& team, i64 key) const {
    const i64 splits =
        problem.sequence_at(key, [](const flash_sequence& each) { return each.span.first.keys; })
            .splits;
    for (i64 plane = 0; plane < 2 * problem.key_heads; ++plane) {
      const view to = (plane % 2 == 0 ? dk : dv).row(key) + plane / 2 * problem.size;
      for (i64 at = 0; at < problem.size; at += team.step()) {
        pack<float, Team::width> sum{};
        for (i64 split = 0; split < splits; ++split) {
          float* term = terms.of(split, plane / 2, key) + plane % 2 * terms.depth + at;
          sum = each(add_values{}, sum, team.load({term, dtype::f32}, problem.size - at));
        }
        team.store(to + at, problem.size - at, sum);
      }
    }
  }
};

}  // namespace berth::detail
