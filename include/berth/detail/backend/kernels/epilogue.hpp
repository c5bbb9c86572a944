// The epilogue path of the fused loss: exp is fused into the logits' GEMM, so no kernel reads
// logits.
//
// With t the label's logit, the first GEMM stores E = exp(z - offset), where offset = t and the
// label's own column is 0. With S the sum of a row of E:
//
//   loss = log1p(S)
//   dX = (E W - S W[label]) / (1 + S)
//   dW = E' (X / (1 + S)), with E[label] = -S
//
// A row whose sum passes 2^60 takes its largest logit as offset instead, and each 1 above becomes
// exp(t - offset). Without that guard, X / (1 + S) goes subnormal near a loss of 78, and E
// overflows at 88.
#pragma once

#include <berth/detail/backend/kernels/row_pass.hpp>

namespace berth::detail {

/// Columns that share one partial sum.
inline constexpr int epilogue_tile = 256;

/// One chunk of rows, and its scratch arrays.
struct epilogue_chunk {
  matrix_view hidden, weight;
  i64 rows, depth;
  float scale;
  int* labels;               ///< [rows]: the label's row of the weight, or `nothing`
  float* label_logits;       ///< [rows]
  float* offsets;            ///< [rows]; +inf for a row that does not count, which makes its E zero
  float* sums;               ///< [tiles of the vocabulary, rows]
  float* peaks;              ///< [tiles of a slab, rows]: the largest z - offset
  matrix_view e;             ///< [rows, columns of a slab]
  matrix_view product;       ///< [rows, depth] in float: E W so far; optional
  int* redo;                 ///< 1 + the first column of the latest slab that overflowed
  i64 first_class, classes;  ///< of the weight's rows, which may be a shard of the vocabulary

  /// The sum of a row of E, over all slabs.
  template <class Team>
  BERTH_HOST_DEVICE float sum_of_row(const Team& team, i64 row) const {
    float sum = 0;
    for (i64 slot = team.first() / Team::width; slot * epilogue_tile < classes;
         slot += team.step() / Team::width)
      sum += sums[slot * rows + row];
    return team.reduce(sum, add_values{});
  }
};

struct label_logits_kernel {
  BERTH_SHARED static constexpr const char* name = "label logits";
  static constexpr bool by_row = true;
  epilogue_chunk chunk;
  token_table table;
  i64 first_row;

  BERTH_HOST_DEVICE grid extent() const { return {chunk.rows, chunk.depth}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const int label = table.target_of(table.token_of(first_row + row));
    const i64 at_label = label - chunk.first_class;
    const int target =
        at_label >= 0 && at_label < chunk.classes ? static_cast<int>(at_label) : nothing;
    float sum = 0;
    for (i64 at = team.first(); target != nothing && at < chunk.depth; at += team.step()) {
      sum += dot(team.load(chunk.hidden.row(row) + at, chunk.depth - at),
                 team.load(chunk.weight.row(target) + at, chunk.depth - at));
    }
    sum = team.reduce(sum, add_values{}) * chunk.scale;
    if (!team.leader()) return;
    chunk.labels[row] = target;
    chunk.label_logits[row] = sum;
    chunk.offsets[row] = target == nothing ? infinity : sum;
    if (row == 0) *chunk.redo = 0;
  }
};

/// Computes E, the sums and the peaks for one slab. On sm_90 a tensor-core kernel replaces this
/// slow body, which runs only where a test forces the path.
struct exp_gemm_kernel {
  BERTH_SHARED static constexpr const char* name = "exp gemm";
  static constexpr bool by_row = true;
  static constexpr int host_width = 16;
  epilogue_chunk chunk;
  i64 first_column, columns;  ///< the first is a multiple of the tile
  bool only_to_redo;

  BERTH_HOST_DEVICE bool idle() const { return only_to_redo && *chunk.redo != first_column + 1; }

  BERTH_HOST_DEVICE grid extent() const {
    return {divide_up(columns, epilogue_tile) * chunk.rows, epilogue_tile, chunk.depth};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item) const {
    if (idle()) return;
    const i64 row = item % chunk.rows;
    const i64 start = item / chunk.rows * epilogue_tile;
    const i64 end = smaller(start + epilogue_tile, columns);
    float sum = 0;
    float peak = -infinity;
    for (i64 column = start + team.first() / Team::width; column < end;
         column += team.step() / Team::width) {
      float z = 0;
      for (i64 at = 0; at < chunk.depth; at += Team::width) {
        z += dot(team.load(chunk.hidden.row(row) + at, chunk.depth - at),
                 team.load(chunk.weight.row(first_column + column) + at, chunk.depth - at));
      }
      z = first_column + column == chunk.labels[row] ? -infinity
                                                     : z * chunk.scale - chunk.offsets[row];
      peak = larger(peak, z);
      sum += fast_exponential(z);
      chunk.e.row(row).set(column, fast_exponential(z));
    }
    sum = team.reduce(sum, add_values{});
    peak = team.reduce(peak, larger_value{});
    if (!team.leader()) return;
    chunk.sums[first_column / epilogue_tile * chunk.rows + item] = sum;
    chunk.peaks[item] = peak;
  }
};

/// What `exp_gemm_kernel` writes, from the float result of a plain GEMM. Only CPUs have it.
struct exp_slab_kernel {
  BERTH_SHARED static constexpr const char* name = "exp slab";
  static constexpr bool by_row = true;
  exp_gemm_kernel job;
  matrix_view products;  ///< [rows, columns of a slab]

  BERTH_HOST_DEVICE grid extent() const { return {job.extent().rows, epilogue_tile, 4}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item) const {
    if (job.idle()) return;
    const epilogue_chunk& chunk = job.chunk;
    const i64 row = item % chunk.rows, start = item / chunk.rows * epilogue_tile;
    const i64 end = smaller(start + epilogue_tile, job.columns);
    const float scale = chunk.scale, offset = chunk.offsets[row];
    const auto exponents = [&](i64 at) {
      const auto count = static_cast<int>(end - at);
      const auto label = static_cast<int>(chunk.labels[row] - job.first_column - at);
      const auto raw = team.load(products.row(row) + at, count);
      return generate<Team::width>([&](int lane) {
        return pick(lane == label, -infinity,
                    pick(lane < count, raw[lane] * scale - offset, -infinity));
      });
    };
    pack<float, Team::width> sums{};
    for (i64 at = start + team.first(); at < end; at += team.step()) {
      const auto e = each([](float x) { return fast_exponential(x); }, exponents(at));
      sums = each(add_values{}, sums, e);
      team.store(chunk.e.row(row) + at, end - at, e);
    }
    const float sum = team.reduce(total(sums), add_values{});
    // The guard wants the peak of a row whose sum passes 2^60, which a small tile cannot hold.
    float peak = 0;
    for (i64 at = start + team.first(); sum > 0x1p30F && at < end; at += team.step())
      peak = larger(peak, fold(exponents(at), larger_value{}));
    peak = team.reduce(peak, larger_value{});
    if (!team.leader()) return;
    chunk.sums[job.first_column / epilogue_tile * chunk.rows + item] = sum;
    chunk.peaks[item] = peak;
  }
};

/// The argument of `backend::takes_epilogue`.
struct exp_gemm_query {
  matrix_view hidden, weight;
  i64 depth;
  float scale;
};

/// After a slab's first GEMM: moves the offset of each row that overflowed, rescales what earlier
/// slabs accumulated for it, and asks for the slab to be redone.
struct overflow_guard_kernel {
  BERTH_SHARED static constexpr const char* name = "overflow guard";
  static constexpr bool by_row = true;
  epilogue_chunk chunk;
  i64 first_column, columns;

  BERTH_HOST_DEVICE grid extent() const { return {chunk.rows, divide_up(columns, epilogue_tile)}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 earlier = first_column / epilogue_tile;
    const i64 first = team.first() / Team::width;
    const i64 step = team.step() / Team::width;
    float sum = 0;
    for (i64 slot = first; slot * epilogue_tile < columns; slot += step)
      sum += chunk.sums[(earlier + slot) * chunk.rows + row];
    if (!(team.reduce(sum, add_values{}) > 0x1p60F)) return;

    float peak = -infinity;
    for (i64 slot = first; slot * epilogue_tile < columns; slot += step)
      peak = larger(peak, chunk.peaks[slot * chunk.rows + row]);
    const float before = chunk.offsets[row];
    const float after = before + team.reduce(peak, larger_value{});
    // Applied twice, since the whole factor may be too small for a float where the result is not.
    const float root = exponential((before - after) / 2);
    for (i64 slot = first; slot < earlier; slot += step) {
      float& part = chunk.sums[slot * chunk.rows + row];
      part = part * root * root;
    }
    for (i64 at = team.first(); chunk.product && earlier > 0 && at < chunk.depth;
         at += team.step()) {
      const view part = chunk.product.row(row) + at;
      team.store(part, chunk.depth - at,
                 scaled(scaled(team.load(part, chunk.depth - at), root), root));
    }
    if (!team.leader()) return;
    chunk.offsets[row] = after;
#ifdef __CUDA_ARCH__
    atomicExch(chunk.redo, static_cast<int>(first_column + 1));
#else
    __atomic_store_n(chunk.redo, static_cast<int>(first_column + 1), __ATOMIC_RELAXED);
#endif
  }
};

/// Finishes the losses and dX, and prepares the operands of dW.
struct finish_epilogue_kernel {
  BERTH_SHARED static constexpr const char* name = "finish epilogue";
  static constexpr bool by_row = true;
  epilogue_chunk chunk;
  token_table table;
  i64 first_row;
  matrix_view d_hidden;  ///< by token; optional
  bool accumulate;
  matrix_view scaled_hidden;   ///< by row; optional
  const shard_summary* whole;  ///< by row, if the weight is a shard

  BERTH_HOST_DEVICE grid extent() const { return {chunk.rows, chunk.depth}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 token = table.token_of(first_row + row);
    const int target = table.target_of(token), column = chunk.labels[row];
    if (target == nothing) {
      for (i64 at = team.first(); at < chunk.depth; at += team.step()) {
        if (d_hidden && !accumulate && token != nothing)
          team.store(d_hidden.row(token) + at, chunk.depth - at, pack<float, Team::width>{});
        if (scaled_hidden)
          team.store(scaled_hidden.row(row) + at, chunk.depth - at, pack<float, Team::width>{});
      }
      return;
    }
    const float others = whole != nullptr ? whole[row].sum : chunk.sum_of_row(team, row);
    const float offset = whole != nullptr ? whole[row].max : chunk.offsets[row];
    const float moved = offset - chunk.label_logits[row];
    const float own = exponential(-moved);
    const float nll = nll_from(others, moved);
    // If the row overflowed on another shard, this shard's E is rescaled to the new offset.
    const float rescale =
        offset == chunk.offsets[row] ? 1 : exponential(chunk.offsets[row] - offset);
    if (rescale != 1 && scaled_hidden) scale_e(team, row, rescale);
    const row_gradient slope =
        table.conclude(token, table.terms_of(token, target), nll, chunk.label_logits[row] + nll, 0,
                       team.leader() && whole == nullptr);

    // The gradient by logit j is `factor * E[j]`, and `at_label` for the label's. A z-loss can
    // cancel the factor, which must not vanish while dW's label column is expressed through it.
    const float floor = 1e-6F * fabsf(slope.label);
    const float share = chunk.scale / (own + others);
    const float factor = share * (fabsf(slope.probability) < floor ? floor : slope.probability);
    const float at_label = slope.excess * (own * share) - slope.label * (others * share);
    if (scaled_hidden && team.leader() && column != nothing)
      chunk.e.row(row).set(column, factor == 0 ? 0 : at_label / factor);
    for (i64 at = team.first(); at < chunk.depth; at += team.step()) {
      const i64 count = chunk.depth - at;
      if (scaled_hidden)
        team.store(scaled_hidden.row(row) + at, count,
                   scaled(team.load(chunk.hidden.row(row) + at, count), factor));
      if (!d_hidden) continue;
      auto g =
          each([=](float product, float w) { return factor * (rescale * product) + at_label * w; },
               team.load(chunk.product.row(row) + at, count),
               team.load(chunk.weight.row(larger(column, 0)) + at, column != nothing ? count : 0));
      if (accumulate) g = each(add_values{}, g, team.load(d_hidden.row(token) + at, count));
      team.store(d_hidden.row(token) + at, count, g);
    }
  }

  template <class Team>
  BERTH_HOST_DEVICE void scale_e(const Team& team, i64 row, float factor) const {
    for (i64 at = team.first(); at < chunk.classes; at += team.step()) {
      const view part = chunk.e.row(row) + at;
      team.store(part, chunk.classes - at, scaled(team.load(part, chunk.classes - at), factor));
    }
    team.reduce(0.0F, add_values{});  // all have stored before the label's column is set
  }
};

}  // namespace berth::detail
