// Gather, scatter-add and one-hot along one axis.
#pragma once

#include <berth/detail/backend/kernels/sort.hpp>
#include <berth/detail/math/elementwise.hpp>

namespace berth::detail {

/// Calls `f` with the typed pointer, so that a loop in it does not test the type.
template <class F>
BERTH_HOST_DEVICE void with_indices(view index, F f) {
  if (index.type == dtype::i64)
    f(index.as<std::int64_t>());
  else
    f(index.as<std::int32_t>());
}

/// The first stage of a bounds check. For each span of `index` it finds the first value outside [0,
/// available), or else the span's start. The single team of `check_indices_kernel` reads only
/// those.
struct find_suspects_kernel {
  BERTH_SHARED static constexpr const char* name = "find suspect indices";
  static constexpr bool by_row = true;
  static constexpr i64 span = 8192;
  view index;
  i64 count, available;
  i64* suspects;

  BERTH_HOST_DEVICE grid extent() const { return {divide_up(count, span), span}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 part) const {
    const i64 end = smaller(count, (part + 1) * span);
    const i64 step = team.step() / Team::width;
    i64 at = part * span + team.first() / Team::width;
    with_indices(index, [&](const auto* typed) {
      // As unsigned, a negative index is out of range too.
      const auto outside = [&](i64 i) {
        return static_cast<u64>(i64{typed[i]}) >= static_cast<u64>(available);
      };
      // Count first, in a loop that vectorizes: usually all are valid.
      i64 found = 0;
      for (i64 i = at; i < end; i += step) found += outside(i);
      if (found == 0) at = end;
      while (at < end && !outside(at)) at += step;
    });
    at = team.reduce(at, smaller_value{});
    if (team.leader()) suspects[part] = at < end ? at : part * span;
  }
};

/// Strides along the three axes over which `gather_kernel` walks.
struct walk_strides {
  i64 block, row, column;

  BERTH_HOST_DEVICE i64 offset(i64 i, i64 j, i64 k) const {
    return i * block + j * row + k * column;
  }
};

/// out[i, j, k] = x[i, j, k] moved by index[i, j, k] * step, or 0 where the index is outside
/// [0, available). `out` is dense.
struct gather_kernel {
  BERTH_SHARED static constexpr const char* name = "gather";
  static constexpr bool by_row = false;
  static constexpr int host_width = 1024;
  view x, index, out;
  walk_strides in_x, in_index;
  i64 step, available;
  i64 blocks, rows, columns;

  BERTH_HOST_DEVICE grid extent() const { return {blocks * rows, columns}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 line, i64 column) const {
    const i64 block = rows == 1 ? line : line / rows;
    const view from = x + in_x.offset(block, line - block * rows, column);
    const view positions = index + in_index.offset(block, line - block * rows, column);
    const view to = out + (line * columns + column);
    const i64 count = smaller<i64>(Team::width, columns - column);
    if (in_index.column == 0 && in_x.column == 1) {  // one index moves the whole pack
      const i64 at = positions.index(0);
      if (at >= 0 && at < available) {
        if constexpr (Team::width == host_width) {
          memcpy(to.data, (from + at * step).data,
                 static_cast<std::size_t>(count * size_of(x.type)));
          return;
        } else if (is_floating(x.type)) {
          return team.store(to, count, team.load(from + at * step, count));
        }
      }
    }
    switch (size_of(x.type)) {
      case 1: return copy<1>(to, from, positions, count);
      case 2: return copy<2>(to, from, positions, count);
      case 4: return copy<4>(to, from, positions, count);
      default: return copy<8>(to, from, positions, count);
    }
  }

 private:
  template <unsigned Bytes>
  struct alignas(Bytes) element {
    unsigned char bytes[Bytes];
  };

  template <unsigned Bytes>
  BERTH_HOST_DEVICE void copy(view to, view from, view positions, i64 count) const {
    // Local copies, since the compiler must assume that the stores below alias the members.
    const auto limit = static_cast<u64>(available);
    const i64 along = step;
    const i64 across = in_x.column;
    const i64 next = in_index.column;
    with_indices(positions, [&](const auto* typed) {
      for (i64 k = 0; k < count; ++k) {
        const i64 at = typed[k * next];
        to.as<element<Bytes>>()[k] = static_cast<u64>(at) < limit
                                         ? from.as<element<Bytes>>()[at * along + k * across]
                                         : element<Bytes>{};
      }
    });
  }
};

/// Scatter-add of `from` [outer, count, inner] into `to` [outer, length, inner], both dense. An
/// index outside the length adds nothing. Indices may repeat: both kernels below give each element
/// of `to` to one thread, which adds in the order of `from`, so results are deterministic.
struct scatter_plan {
  view to, from;
  i64 outer, length, count, inner;
  bool shared;  ///< one list of indices serves all lines; otherwise they have the shape of `from`
  bool replaces = false;  ///< each term overwrites the sum
};

/// A thread walks along the whole axis. The elements are float or int64.
struct scatter_in_order_kernel {
  BERTH_SHARED static constexpr const char* name = "scatter-add in order";
  static constexpr bool by_row = false;
  scatter_plan plan;
  view index;

  BERTH_HOST_DEVICE grid extent() const { return {plan.outer, plan.inner, plan.count}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& /*team*/, i64 block, i64 column) const {
    const i64 last = smaller(column + Team::width, plan.inner);
    if (is_floating(plan.to.type))
      add<float>(block, column, last);
    else
      add<i64>(block, column, last);
  }

 private:
  template <class V>
  BERTH_HOST_DEVICE void add(i64 block, i64 first, i64 last) const {
    V* to = plan.to.as<V>() + block * plan.length * plan.inner;
    const V* from = plan.from.as<V>() + block * plan.count * plan.inner;
    const auto limit = static_cast<u64>(plan.length);
    const i64 count = plan.count;
    const i64 inner = plan.inner;
    with_indices(index + (plan.shared ? 0 : block * count * inner), [&](const auto* typed) {
      const auto add_term = [&](i64 at, i64 offset, V term) {
        if (static_cast<u64>(at) >= limit) return;
        V& sum = to[at * inner + offset];
        sum = plan.replaces ? term : add_wrapping{}(sum, term);
      };
      if (inner == 1) {
        for (i64 j = 0; j < count; ++j) add_term(typed[j], 0, from[j]);
        return;
      }
      for (i64 j = 0; j < count; ++j) {
        for (i64 k = first; k < last; ++k)
          add_term(typed[plan.shared ? j : j * inner + k], k, from[j * inner + k]);
      }
    });
  }
};

/// Scatter-add by sorted indices. The thread at the start of a run of equal indices adds the run.
struct scatter_sorted_kernel {
  BERTH_SHARED static constexpr const char* name = "scatter-add sorted";
  static constexpr bool by_row = false;
  static constexpr int host_width = 256;
  scatter_plan plan;
  const sort_entry* sorted;  ///< [count] if the indices are shared, otherwise [outer, inner, count]

  BERTH_HOST_DEVICE grid extent() const {
    return plan.shared ? grid{plan.outer * plan.count, plan.inner}
                       : grid{plan.outer * plan.inner * plan.count, 1};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item, i64 column) const {
    const i64 line = item / plan.count;
    const i64 first = item - line * plan.count;
    const sort_entry* entries = sorted + (plan.shared ? 0 : line * plan.count);
    const i64 at = entries[first].key;
    if (at < 0 || at >= plan.length || (first > 0 && entries[first - 1].key == at)) return;
    const i64 block = plan.shared ? line : line / plan.inner;
    if (!plan.shared) column = line - block * plan.inner;
    const i64 lanes = plan.shared ? plan.inner - column : 1;
    const view to = plan.to + ((block * plan.length + at) * plan.inner + column);
    const view from = plan.from + (block * plan.count * plan.inner + column);
    if constexpr (Team::width == host_width) {
      // Floats need no conversion, so a CPU adds them in place and not through packs.
      if (to.type == dtype::f32 && from.type == dtype::f32 && !plan.replaces) {
        const i64 count = smaller<i64>(lanes, host_width);
        for (i64 j = first; j < plan.count && entries[j].key == at; ++j) {
          const float* terms = from.as<float>() + entries[j].position * plan.inner;
          for (i64 k = 0; k < count; ++k) to.as<float>()[k] += terms[k];
        }
        return;
      }
    }
    const auto add = [&](auto zero) {
      using V = decltype(zero);
      auto sum = team.template load<V>(to, lanes);
      BERTH_NO_UNROLL
      for (i64 j = first; j < plan.count && entries[j].key == at; ++j) {
        const auto term = team.template load<V>(from + entries[j].position * plan.inner, lanes);
        sum = plan.replaces ? term : each(add_wrapping{}, sum, term);
      }
      team.store(to, lanes, sum);
    };
    if (is_floating(to.type))
      add(float{});
    else
      add(i64{});
  }
};

/// out[row, column] = whether index[row] is that column
struct one_hot_kernel {
  BERTH_SHARED static constexpr const char* name = "one hot";
  static constexpr bool by_row = false;
  view index, out;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const view to = out + (row * size.columns + column);
    const i64 count = size.columns - column;
    const i64 at = index.index(row);
    const int hot = at >= column && at < column + Team::width ? static_cast<int>(at - column) : -1;
    if (is_floating(to.type))
      team.store(to, count,
                 generate<Team::width>([hot](int lane) { return pick(lane == hot, 1.0F, 0.0F); }));
    else
      team.store(to, count, generate<Team::width>([hot](int lane) { return i64{lane == hot}; }));
  }
};

}  // namespace berth::detail
