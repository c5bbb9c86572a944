// Dropout masks, and the standalone dropout kernel.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/layers.hpp>

namespace berth::detail {

/// The most layers that read one input together, each with a mask of its own: q, k and v.
inline constexpr int most_siblings = 3;

/// `all[index]`. A GPU keeps an array in registers only if every index is a constant.
template <class T>
BERTH_HOST_DEVICE T sibling(const T (&all)[most_siblings], int index) {
  return index == 0 ? all[0] : (index == 1 ? all[1] : all[2]);
}

/// A row's mask depends on its key and on `salt`, not on the row's position in the batch.
struct dropout_rule {
  float probability = 0;
  u64 salt = 0;

  /// `keys` is optional; by default a row's key is its number.
  template <int Width>
  BERTH_HOST_DEVICE pack<float, Width> apply(const pack<float, Width>& values, view keys, i64 row,
                                             i64 column) const {
    const u64 seed = random_bits(salt, static_cast<u64>(keys ? keys.index(row) : row));
    return each(multiply_values{}, values, generate<Width>([&](int lane) {
                  return dropout_factor(seed, column + lane, probability);
                }));
  }
};

struct dropped_copy {
  matrix_view to{};
  dropout_rule rule{};
};

/// Masked copies of a kernel's result, which it writes while the values are in registers.
struct dropped_copies {
  dropped_copy copies[most_siblings] = {{}, {}, {}};
  int count = 0;
  view keys{};

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, copies[0].to, copies[1].to, copies[2].to);
  }

  template <class Team>
  BERTH_HOST_DEVICE void store(const Team& team, i64 row, i64 column, i64 rest,
                               const pack<float, Team::width>& values, i64 first_column = 0) const {
    BERTH_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const dropped_copy own = sibling(copies, i);
      team.store(own.to.row(row) + column, rest,
                 own.rule.apply(values, keys, row, first_column + column));
    }
  }
};

struct dropout_kernel {
  BERTH_SHARED static constexpr const char* name = "dropout";
  static constexpr bool by_row = false;
  matrix_view x;
  dropped_copies dropped;
  grid size;
  i64 first_column = 0;  ///< of `x` in the whole tensor, if it is a shard

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, x);
    dropped.list_operands(f);
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 rest = size.columns - column;
    dropped.store(team, row, column, rest, team.load(x.row(row) + column, rest), first_column);
  }
};

}  // namespace berth::detail
