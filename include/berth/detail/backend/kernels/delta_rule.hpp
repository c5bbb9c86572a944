// The gated delta rule by chunks, as GEMMs. With a chunk's tokens as rows, S the state before it, c
// the running sum of its log decays, and D[i, j] = exp(c[i] - c[j]) for i >= j:
//
//   T = (I + strictly lower part of (beta K K' * D))^-1        P = Q K' * D
//   R = beta (V - exp(c) K S)          N = T R                 O = exp(c) Q S + P N
//   the next S = exp(c[last]) S + (exp(c[last] - c) K)' N
//
// No exponent is positive. Only the state, and its gradient, pass from chunk to chunk, and their
// columns are independent. So two scans hold them in float accumulators, and all else runs on all
// chunks at once. No kernel uses atomics, so results are deterministic.
#pragma once

#include <berth/detail/backend/kernels/recurrent.hpp>
#include <berth/detail/backend/tile_kernel.hpp>
#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

static_assert(sequence_table::chunk_size == tile_size);

/// exp(x), but 0 where products with it would soon be subnormal, which is slow on a CPU.
BERTH_INLINE float decay_of(float x) { return pick(x < -40, 0.0F, exponential(x)); }

/// What a team knows of each token of a chunk, for one head.
struct chunk_gates {
  float *beta, *sums, *from_start, *to_end;

  BERTH_INLINE float between(int i, int j) const {
    return pick(i >= j, decay_of(sums[i] - sums[j]), 0.0F);
  }
  BERTH_INLINE float whole() const { return from_start[tile_size - 1]; }
};

/// The matrices are [tokens, heads * size]. q and k are normalized.
struct delta_problem {
  static constexpr int most_key_tiles = 2;
  sequence_table table;
  matrix_view q, k, v;
  matrix_view mixing;      ///< [tokens, heads, 2, 64]: the token's row of T, and of P
  float *beta, *log_sums;  ///< [tokens, heads]; the second is c
  i64 key_heads, heads, key_size, value_size;

  struct chunk {
    i64 first;
    int rows;
    bool opens, closes;  ///< its sequence
  };

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, q, k, mixing);
    f(v.first, v.stride | key_size | value_size);
  }

  BERTH_INLINE i64 group() const { return heads / key_heads; }
  BERTH_INLINE int key_tiles() const { return static_cast<int>(divide_up(key_size, tile_size)); }
  BERTH_INLINE i64 value_tiles() const { return divide_up(value_size, tile_size); }
  BERTH_INLINE static int width(i64 size, i64 tile) {
    return static_cast<int>(smaller<i64>(tile_size, size - tile * tile_size));
  }

  BERTH_HOST_DEVICE grid all_chunks() const {
    return {table.chunks * key_heads, tile_size, 1 << 8};
  }
  BERTH_HOST_DEVICE grid all_scans() const {
    return {table.sequences * heads * value_tiles(), tile_size, 1 << 8};
  }

  BERTH_INLINE chunk chunk_at(i64 index) const {
    const i64 first = table.first_token(index), end = table.first_token(index + 1);
    return {first, static_cast<int>(end - first), table.position(first) == 0,
            table.position(end) == 0};
  }

  BERTH_INLINE tile_window keys(matrix_view x, chunk c, i64 key_head, i64 tile) const {
    return {x.row(c.first) + (key_head * key_size + tile * tile_size), x.stride, c.rows,
            width(key_size, tile)};
  }
  BERTH_INLINE tile_window values(matrix_view x, chunk c, i64 head, i64 tile) const {
    return {x.row(c.first) + (head * value_size + tile * tile_size), x.stride, c.rows,
            width(value_size, tile)};
  }
  /// T for 0, and P for 1. Their rows are filled up to whole packs.
  BERTH_INLINE tile_window mixing_of(chunk c, i64 head, int which) const {
    return {mixing.row(c.first) + (2 * head + which) * tile_size, mixing.stride, c.rows,
            static_cast<int>(round_up(c.rows, 8))};
  }
  /// A tile of a state of [heads, key size, value size].
  BERTH_INLINE tile_window state(view all, i64 head, i64 key_tile, i64 tile) const {
    return {all + ((head * key_size + key_tile * tile_size) * value_size + tile * tile_size),
            value_size, width(key_size, key_tile), width(value_size, tile)};
  }
  /// The state between two chunks, before `token`. A whole chunk precedes each, so `tokens / 64`
  /// slots serve any packing.
  BERTH_INLINE view boundary(view all, i64 token) const {
    return all + (token / tile_size - 1) * heads * key_size * value_size;
  }

  template <class Team>
  BERTH_INLINE static chunk_gates gates_in(const Team& team) {
    return {team.vector(0), team.vector(1), team.vector(2), team.vector(3)};
  }

  /// Ends with a `sync`, and needs one before it.
  template <class Team>
  BERTH_INLINE chunk_gates load_gates(const Team& team, chunk c, i64 head) const {
    const chunk_gates gates = gates_in(team);
    const float last = log_sums[(c.first + c.rows - 1) * heads + head];
    team.each_row([&](int i) {
      const i64 at = (c.first + smaller(i, c.rows - 1)) * heads + head;
      gates.beta[i] = i < c.rows ? beta[at] : 0;
      gates.sums[i] = log_sums[at];
    });
    team.each_row([&](int i) {
      const float sum = gates.sums[i];
      gates.from_start[i] = decay_of(sum);
      gates.to_end[i] = decay_of(last - sum);
    });
    team.sync();
    return gates;
  }

  /// K K' and Q K'.
  template <class Team>
  BERTH_INLINE void scores(const Team& team, chunk c, i64 key_head, typename Team::sums& kk,
                           typename Team::sums& qk) const {
    team.clear(kk, c.rows, c.rows);
    team.clear(qk, c.rows, c.rows);
    for (int tile = 0; tile < key_tiles(); ++tile) {
      const auto own_keys = team.fetch(0, keys(k, c, key_head, tile));
      const auto queries = team.fetch(1, keys(q, c, key_head, tile));
      team.sync();
      team.template multiply<false, true>(kk, own_keys, own_keys);
      team.template multiply<false, true>(qk, queries, own_keys);
      team.sync();
    }
  }
};

template <class Team>
BERTH_INLINE void scale_rows(const Team& team, typename Team::sums& x, const float* factors) {
  team.update(x, [factors](int i, int, float value) { return factors[i] * value; });
}

/// Computes c, T and P. A task is one chunk of one key head.
struct delta_prepare_kernel {
  BERTH_SHARED static constexpr const char* name = "delta rule, within chunks";
  static constexpr bool by_row = true, by_tiles = true;
  delta_problem problem;
  const float* log_decay;  ///< [tokens, heads]

  BERTH_HOST_DEVICE grid extent() const { return problem.all_chunks(); }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    problem.list_operands(f);
  }

  template <class Team>
  BERTH_INLINE void operator()(const Team& team, i64 task) const {
    const delta_problem& p = problem;
    const auto c = p.chunk_at(task / p.key_heads);
    const i64 key_head = task % p.key_heads;
    const chunk_gates gates = delta_problem::gates_in(team);
    typename Team::sums kk, qk, own;
    p.scores(team, c, key_head, kk, qk);
    for (i64 head = key_head * p.group(); head < (key_head + 1) * p.group(); ++head) {
      const auto at = [&](int i) { return (c.first + i) * p.heads + head; };
      team.each_row([&](int i) {
        // A lower decay is 0 all the same, and would only cost the sums their precision.
        const float given = i < c.rows ? log_decay[at(i)] : 0;
        gates.sums[i] = pick(given < -64, -64.0F, given);
        gates.beta[i] = i < c.rows ? p.beta[at(i)] : 0;
      });
      team.sync();
      if (team.leader()) {
        float sum = 0;
        for (int i = 0; i < tile_size; ++i) gates.sums[i] = sum += gates.sums[i];
      }
      // D is a similarity transform, so it can be applied after inverting.
      team.clear(own, c.rows, c.rows);
      team.update(
          own,
          [gates](int i, int j, float, float x) { return pick(i > j, gates.beta[i] * x, 0.0F); },
          kk);
      team.invert(own);
      team.update(own, [gates](int i, int j, float x) { return x * gates.between(i, j); });
      team.store(p.mixing_of(c, head, 0), own);
      team.update(
          own, [gates](int i, int j, float, float x) { return x * gates.between(i, j); }, qk);
      team.store(p.mixing_of(c, head, 1), own);
      team.each_row([&](int i) {
        if (i < c.rows) p.log_sums[at(i)] = gates.sums[i];
      });
      team.sync();
    }
  }
};

/// One task of a scan: a tile of one head's value columns, over the chunks of one sequence.
template <class Team>
struct delta_scan {
  static constexpr int most = delta_problem::most_key_tiles;
  const delta_problem& p;
  const Team& team;
  i64 sequence, head, tile;
  int width;
  typename Team::sums state[most];  ///< or its gradient
  typename Team::operand keys[most]{}, queries[most]{}, solver{}, scores{};

  BERTH_INLINE delta_scan(const delta_problem& problem, const Team& own, i64 task)
      : p(problem),
        team(own),
        sequence(task / (p.heads * p.value_tiles())),
        head(task / p.value_tiles() % p.heads),
        tile(task % p.value_tiles()),
        width(delta_problem::width(p.value_size, tile)) {}

  BERTH_INLINE bool has(int part) const { return part < p.key_tiles(); }
  BERTH_INLINE tile_window part_in(view all, int part) const {
    return p.state(all, head, part, tile);
  }

  /// From zeros, if `from` is null.
  BERTH_INLINE void start(view from) {
    BERTH_UNROLL
    for (int part = 0; part < most; ++part) {
      if (from && has(part))
        team.load(state[part], part_in(from, part));
      else
        team.clear(state[part], larger(0, delta_problem::width(p.key_size, part)), width);
    }
  }

  BERTH_INLINE void save(view to) const {
    BERTH_UNROLL
    for (int part = 0; part < most; ++part) {
      if (has(part)) team.store(part_in(to, part), state[part]);
    }
  }

  /// Puts all of a chunk's loads in flight at once. `own` gets its rows of `x`.
  BERTH_INLINE chunk_gates fetch(delta_problem::chunk c, bool reads, matrix_view x,
                                 typename Team::sums& own) {
    team.sync();
    BERTH_UNROLL
    for (int part = 0; part < most; ++part) {
      if (!has(part)) continue;
      keys[part] = team.fetch(part, p.keys(p.k, c, head / p.group(), part));
      if (reads) queries[part] = team.fetch(most + part, p.keys(p.q, c, head / p.group(), part));
    }
    solver = team.fetch(2 * most, p.mixing_of(c, head, 0));
    if (reads) scores = team.fetch(2 * most + 1, p.mixing_of(c, head, 1));
    team.load(own, p.values(x, c, head, tile));
    return p.load_gates(team, c, head);
  }

  /// state = factor * state + by' x
  BERTH_INLINE void write(float factor, const typename Team::operand* by,
                          const typename Team::sums& x) {
    const auto staged = team.stage(0, x);
    BERTH_UNROLL
    for (int part = 0; part < most; ++part) {
      if (!has(part)) continue;
      if (factor != 1)
        team.update(state[part], [factor](int, int, float value) { return factor * value; });
      team.template multiply<true, false>(state[part], by[part], staged);
    }
  }
};

/// Carries the state through each sequence. A decoding step is a chunk of one token.
struct delta_scan_kernel {
  BERTH_SHARED static constexpr const char* name = "delta rule scan";
  static constexpr bool by_row = true, by_tiles = true;
  delta_problem problem;
  matrix_view out{};      ///< O; without it, the next two are written, for the backward pass
  matrix_view written{};  ///< N
  view boundaries{};
  state_slots states{};

  BERTH_HOST_DEVICE grid extent() const { return problem.all_scans(); }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    problem.list_operands(f);
    list_rows(f, out, written);
    f(boundaries, 0);
  }

  template <class Team>
  BERTH_INLINE void operator()(const Team& team, i64 task) const {
    const delta_problem& p = problem;
    delta_scan<Team> scan(p, team, task);
    const bool resumes = states.resumed != nullptr, reads = static_cast<bool>(out);
    scan.start(resumes ? states.of(scan.sequence) : view{});
    typename Team::sums residual, product, result;
    const i64 end = p.table.first_chunk(scan.sequence + 1);
    for (i64 index = p.table.first_chunk(scan.sequence); index < end; ++index) {
      const auto c = p.chunk_at(index);
      const chunk_gates gates = scan.fetch(c, reads, p.v, residual);
      team.clear(product, c.rows, scan.width);
      team.clear(result, c.rows, scan.width);
      if (!reads && !c.opens) scan.save(p.boundary(boundaries, c.first));
      BERTH_UNROLL
      for (int part = 0; part < delta_problem::most_key_tiles; ++part) {
        if (!scan.has(part) || (c.opens && !resumes)) continue;
        const auto state = team.stage(0, scan.state[part]);
        team.template multiply<false, false>(product, scan.keys[part], state);
        if (reads) team.template multiply<false, false>(result, scan.queries[part], state);
      }
      team.update(
          residual,
          [gates](int i, int, float value, float recalled) {
            return gates.beta[i] * (value - gates.from_start[i] * recalled);
          },
          product);
      team.clear(product, c.rows, scan.width);
      team.template multiply<false, false>(product, scan.solver, team.stage(0, residual));
      if (reads) {
        scale_rows(team, result, gates.from_start);
        team.template multiply<false, false>(result, scan.scores, team.stage(0, product));
        team.store(p.values(out, c, scan.head, scan.tile), result);
      } else {
        team.store(p.values(written, c, scan.head, scan.tile), product);
      }
      if (c.closes && states.first == nullptr) break;
      scale_rows(team, product, gates.to_end);
      scan.write(gates.whole(), scan.keys, product);
    }
    for (i64 copy = 0; copy < states.copies; ++copy) scan.save(states.of(scan.sequence, copy));
  }
};

/// Carries the state's gradient back through each sequence. With dS that of the next state:
///
///   dR = T' (P' dO + exp(c[last] - c) K dS)
///   the previous dS = exp(c[last]) dS + Q' exp(c) dO - K' beta exp(c) dR
struct delta_scan_backward_kernel {
  BERTH_SHARED static constexpr const char* name = "delta rule scan backward";
  static constexpr bool by_row = true, by_tiles = true;
  delta_problem problem;
  matrix_view d_out, d_residual;
  view d_boundaries;

  BERTH_HOST_DEVICE grid extent() const { return problem.all_scans(); }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    problem.list_operands(f);
    list_rows(f, d_out, d_residual);
    f(d_boundaries, 0);
  }

  template <class Team>
  BERTH_INLINE void operator()(const Team& team, i64 task) const {
    const delta_problem& p = problem;
    delta_scan<Team> scan(p, team, task);
    scan.start({});
    typename Team::sums upstream, d_written, d_own;
    for (i64 index = p.table.first_chunk(scan.sequence + 1) - 1;; --index) {
      const auto c = p.chunk_at(index);
      const chunk_gates gates = scan.fetch(c, true, d_out, upstream);
      team.clear(d_written, c.rows, scan.width);
      BERTH_UNROLL
      for (int part = 0; part < delta_problem::most_key_tiles; ++part) {
        if (!scan.has(part) || c.closes) continue;
        team.template multiply<false, false>(d_written, scan.keys[part],
                                             team.stage(0, scan.state[part]));
      }
      scale_rows(team, d_written, gates.to_end);
      team.template multiply<true, false>(d_written, scan.scores, team.stage(0, upstream));
      team.clear(d_own, c.rows, scan.width);
      team.template multiply<true, false>(d_own, scan.solver, team.stage(0, d_written));
      team.store(p.values(d_residual, c, scan.head, scan.tile), d_own);
      if (c.opens) return;
      scale_rows(team, upstream, gates.from_start);
      scan.write(gates.whole(), scan.queries, upstream);
      team.update(d_own, [gates](int i, int, float value) {
        return -gates.beta[i] * gates.from_start[i] * value;
      });
      scan.write(1, scan.keys, d_own);
      scan.save(p.boundary(d_boundaries, c.first));
    }
  }
};

/// All gradients, from what the scans have left. A task is one chunk of one key head, and sums dq
/// and dk over that head's group.
struct delta_gradients_kernel {
  BERTH_SHARED static constexpr const char* name = "delta rule gradients";
  static constexpr bool by_row = true, by_tiles = true;
  delta_problem problem;
  matrix_view d_out, written;
  view boundaries, d_boundaries;
  matrix_view dq, dk, dv;  ///< dv comes with dR in it
  float *d_log_decay, *d_beta;

  BERTH_HOST_DEVICE grid extent() const { return problem.all_chunks(); }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    problem.list_operands(f);
    list_rows(f, d_out, written, dq, dk, dv);
    f(boundaries, 0);
    f(d_boundaries, 0);
  }

  template <class Team>
  BERTH_INLINE void operator()(const Team& team, i64 task) const {
    const delta_problem& p = problem;
    const auto c = p.chunk_at(task / p.key_heads);
    const i64 key_head = task % p.key_heads, first = key_head * p.group(), end = first + p.group();
    typename Team::sums d_kk, d_qk;
    within_chunk(team, c, key_head, d_kk, d_qk);
    const auto d_keys = team.stage(0, d_kk), d_scores = team.stage(1, d_qk);
    for (int tile = 0; tile < p.key_tiles(); ++tile) {
      const tile_window own_keys = p.keys(p.k, c, key_head, tile);
      const auto keys = team.fetch(0, own_keys);
      const auto queries = team.fetch(1, p.keys(p.q, c, key_head, tile));
      team.sync();
      typename Team::sums d_query, d_key;
      team.clear(d_query, c.rows, own_keys.columns);
      team.clear(d_key, c.rows, own_keys.columns);
      team.template multiply<false, false>(d_query, d_scores, keys);
      team.template multiply<true, false>(d_key, d_scores, queries);
      team.template multiply<false, false>(d_key, d_keys, keys);
      team.template multiply<true, false>(d_key, d_keys, keys);
      team.sync();
      for (i64 head = first; head < end && !(c.opens && c.closes); ++head)
        through_states(team, c, head, tile, d_query, d_key);
      team.store(p.keys(dq, c, key_head, tile), d_query);
      team.store(p.keys(dk, c, key_head, tile), d_key);
    }
    for (i64 head = first; head < end; ++head) {
      const gate_terms terms = start_terms(team, c, head);
      for (i64 tile = 0; tile < p.value_tiles(); ++tile) {
        typename Team::sums d_value, value;
        team.load(d_value, p.values(dv, c, head, tile));
        team.load(value, p.values(p.v, c, head, tile));
        team.add_row_sums(terms.beta, product{}, d_value, value);
        scale_rows(team, d_value, terms.gates.beta);
        team.store(p.values(dv, c, head, tile), d_value);
      }
      add_terms(team, c, head, terms, true);
    }
  }

 private:
  struct product {
    BERTH_INLINE float operator()(int, int, float a, float b) const { return a * b; }
  };
  struct plus {
    BERTH_INLINE float operator()(int, int, float a, float b) const { return a + b; }
  };

  /// Terms of the gates' gradients, by token. Those of the log decay belong to that token and all
  /// before it, to all after it, or to the whole chunk.
  struct gate_terms {
    chunk_gates gates;
    float *beta, *up_to, *after, *all;
  };

  template <class Team>
  BERTH_INLINE gate_terms start_terms(const Team& team, delta_problem::chunk c, i64 head) const {
    const gate_terms terms{delta_problem::gates_in(team), team.vector(4), team.vector(5),
                           team.vector(6), team.vector(7)};
    team.each_row(
        [&](int i) { terms.beta[i] = terms.up_to[i] = terms.after[i] = terms.all[i] = 0; });
    problem.load_gates(team, c, head);
    return terms;
  }

  template <class Team>
  BERTH_INLINE void add_terms(const Team& team, delta_problem::chunk c, i64 head,
                              const gate_terms& terms, bool accumulate) const {
    team.sync();
    if (team.leader()) {
      float later = 0, earlier = 0;
      for (int i = tile_size - 1; i >= 0; --i) {
        terms.up_to[i] = later += terms.up_to[i];
        earlier += terms.all[i];
      }
      for (int i = 0; i < c.rows; ++i) {
        terms.up_to[i] += earlier;
        earlier += terms.after[i];
      }
    }
    team.sync();
    team.each_row([&](int i) {
      if (i >= c.rows) return;
      const i64 at = (c.first + i) * problem.heads + head;
      d_log_decay[at] = terms.up_to[i] + (accumulate ? d_log_decay[at] : 0);
      d_beta[at] = terms.beta[i] + (accumulate ? d_beta[at] : 0);
    });
  }

  /// The gradients of K K' and Q K', from dO N' and -dR N'.
  template <class Team>
  BERTH_INLINE void within_chunk(const Team& team, delta_problem::chunk c, i64 key_head,
                                 typename Team::sums& d_kk, typename Team::sums& d_qk) const {
    const delta_problem& p = problem;
    typename Team::sums kk, qk, by_keys, by_queries;
    p.scores(team, c, key_head, kk, qk);
    team.clear(d_kk, c.rows, c.rows);
    team.clear(d_qk, c.rows, c.rows);
    for (i64 head = key_head * p.group(); head < (key_head + 1) * p.group(); ++head) {
      const gate_terms terms = start_terms(team, c, head);
      const chunk_gates gates = terms.gates;
      team.clear(by_keys, c.rows, c.rows);
      team.clear(by_queries, c.rows, c.rows);
      for (i64 tile = 0; tile < p.value_tiles(); ++tile) {
        const auto upstream = team.fetch(0, p.values(d_out, c, head, tile));
        const auto d_residual = team.fetch(1, p.values(dv, c, head, tile));
        const auto own = team.fetch(2, p.values(written, c, head, tile));
        team.sync();
        team.template multiply<false, true>(by_queries, upstream, own);
        team.template multiply<false, true>(by_keys, d_residual, own);
        team.sync();
      }
      team.update(by_queries, [gates](int i, int j, float x) { return x * gates.between(i, j); });
      team.update(by_keys, [gates](int i, int j, float x) {
        return pick(i > j, -x * gates.between(i, j), 0.0F);
      });
      team.add_row_sums(terms.beta, product{}, by_keys, kk);
      scale_rows(team, by_keys, gates.beta);
      team.update(d_kk, plus{}, by_keys);
      team.update(d_qk, plus{}, by_queries);
      // D[i, j] has c[i] - c[j] in its exponent, which cancels on the diagonal.
      team.update(
          by_keys,
          [](int i, int j, float dx, float x, float dy, float y) {
            return pick(i > j, dx * x + dy * y, 0.0F);
          },
          kk, by_queries, qk);
      team.add_row_sums(terms.up_to, [](int, int, float x) { return x; }, by_keys);
      team.add_column_sums(terms.up_to, [](int, int, float x) { return -x; }, by_keys);
      add_terms(team, c, head, terms, false);
    }
  }

  /// What reaches one tile of q and k through S and through the next S.
  template <class Team>
  BERTH_INLINE void through_states(const Team& team, delta_problem::chunk c, i64 head, int key_tile,
                                   typename Team::sums& d_query, typename Team::sums& d_key) const {
    const delta_problem& p = problem;
    const gate_terms terms = start_terms(team, c, head);
    const chunk_gates gates = terms.gates;
    const int width = delta_problem::width(p.key_size, key_tile);
    typename Team::sums read, recalled, stored, first, second;
    team.clear(read, c.rows, width);
    team.clear(recalled, c.rows, width);
    team.clear(stored, c.rows, width);
    const view before = c.opens ? view{} : p.boundary(boundaries, c.first);
    const view d_next = c.closes ? view{} : p.boundary(d_boundaries, c.first + c.rows);
    for (i64 tile = 0; tile < p.value_tiles(); ++tile) {
      typename Team::operand upstream{}, d_residual{}, state{}, own{}, d_state{};
      if (before) {
        upstream = team.fetch(0, p.values(d_out, c, head, tile));
        d_residual = team.fetch(1, p.values(dv, c, head, tile));
        state = team.fetch(2, p.state(before, head, key_tile, tile));
      }
      if (d_next) {
        own = team.fetch(3, p.values(written, c, head, tile));
        d_state = team.fetch(4, p.state(d_next, head, key_tile, tile));
      }
      team.sync();
      if (before) {
        team.template multiply<false, true>(read, upstream, state);
        team.template multiply<false, true>(recalled, d_residual, state);
      }
      if (d_next) team.template multiply<false, true>(stored, own, d_state);
      if (before && d_next) {
        team.load(first, p.state(before, head, key_tile, tile));
        team.load(second, p.state(d_next, head, key_tile, tile));
        team.add_row_sums(
            terms.all,
            [whole = gates.whole()](int, int, float s, float ds) { return whole * s * ds; }, first,
            second);
      }
      team.sync();
    }
    team.load(first, p.keys(p.q, c, head / p.group(), key_tile));
    team.load(second, p.keys(p.k, c, head / p.group(), key_tile));
    scale_rows(team, read, gates.from_start);
    scale_rows(team, stored, gates.to_end);
    team.update(recalled, [gates](int i, int, float x) { return -gates.from_start[i] * x; });
    team.add_row_sums(terms.beta, product{}, recalled, second);
    scale_rows(team, recalled, gates.beta);
    team.add_row_sums(
        terms.up_to, [](int, int, float dx, float x, float dy, float y) { return dx * x + dy * y; },
        read, first, recalled, second);
    team.add_row_sums(terms.after, product{}, stored, second);
    team.update(d_query, plus{}, read);
    team.update(
        d_key, [](int, int, float sum, float x, float y) { return sum + x + y; }, recalled, stored);
    add_terms(team, c, head, terms, true);
  }
};

/// Mamba 2's gates: log decay = -exp(a_log) * softplus(a + dt_bias), and beta = sigmoid(b).
struct delta_gates_kernel {
  BERTH_SHARED static constexpr const char* name = "delta gates";
  static constexpr bool by_row = false;
  static constexpr int host_width = 8;
  matrix_view a, b;
  view a_log, dt_bias;
  /// Written going forward. Going backward they hold their gradients, which are replaced by the
  /// terms of those of `a_log` and `dt_bias`.
  matrix_view log_decay, beta;
  grid size;
  matrix_view da{}, db{};  ///< present going backward

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 token, i64 head) const {
    const i64 rest = size.columns - head;
    const auto load = [&](matrix_view x) { return team.load(x.row(token) + head, rest); };
    const auto store = [&](matrix_view x, const pack<float, Team::width>& values) {
      team.store(x.row(token) + head, rest, values);
    };
    const auto rate = each([](float x) { return -exponential(x); }, team.load(a_log + head, rest));
    const auto step = each(add_values{}, load(a), team.load(dt_bias + head, rest));
    const auto decay = each(
        [](float r, float x) { return r * pick(x > 20, x, log1pf(exponential(x))); }, rate, step);
    const auto share = each([](float x) { return logistic(x); }, load(b));
    if (!da) {
      store(log_decay, decay);
      store(beta, share);
      return;
    }
    const auto d_decay = load(log_decay);
    const auto d_step =
        each([](float d, float r, float x) { return d * r * logistic(x); }, d_decay, rate, step);
    store(da, d_step);
    store(db, each([](float d, float s) { return d * s * (1 - s); }, load(beta), share));
    store(log_decay, each(multiply_values{}, d_decay, decay));
    store(beta, d_step);
  }
};

}  // namespace berth::detail
