// wgmma and setmaxnreg, after the PTX manual. A group of wgmmas reads its operands and writes its
// accumulators at the first wait that covers it.
#include <berth/base/half.hpp>

#include <algorithm>
#include <cmath>
#include <simulator/runtime/host_gemm.hpp>
#include <simulator/runtime/in_flight.hpp>
#include <utility>

namespace simulator {
namespace {

constexpr int tile_rows = 64, tile_columns = 256, tile_depth = 16;

/// A descriptor of a K-major operand.
struct operand_layout {
  explicit operand_layout(u64 descriptor)
      : start(bytes_at(descriptor, 0)),
        leading(bytes_at(descriptor, 16)),
        stride(bytes_at(descriptor, 32)),
        span(std::array{16U, 128U, 64U, 32U}[descriptor >> 62]) {
    constexpr u64 known_bits = 0xC000'3FFF'3FFF'3FFF;
    insist((descriptor & ~known_bits) == 0, "has a base offset or stray bits in a descriptor");
  }

  /// Eight rows lie `span` bytes apart, and the next eight `stride` further on. A row's second 16
  /// bytes follow its first, or come `leading` bytes later if there is no swizzle.
  u32 address(u32 row, u32 half) const {
    return swizzled(start + row / 8 * stride + row % 8 * span + half * (span == 16 ? leading : 16),
                    span);
  }

  shared_range range(u32 rows) const {
    u32 begin = ~0U, end = 0;
    for (u32 piece = 0; piece < 2 * rows; ++piece) {
      begin = std::min(begin, address(piece / 2, piece % 2));
      end = std::max(end, address(piece / 2, piece % 2) + 16);
    }
    return own_range(begin, end - begin);
  }

  /// Row after row.
  std::vector<double> read(u32 rows) const {
    std::vector<double> values(std::size_t{rows} * tile_depth);
    const unsigned rank = this_thread().rank;
    double* next = values.data();
    for (u32 piece = 0; piece < 2 * rows; ++piece) {
      const auto* stored =
          reinterpret_cast<const berth::bf16*>(shared_at(rank, address(piece / 2, piece % 2)));
      for (int i = 0; i < 8; ++i) *next++ = static_cast<float>(stored[i]);
    }
    return values;
  }

  static u32 bytes_at(u64 descriptor, int bit) {
    return static_cast<u32>(descriptor >> bit & 0x3FFF) << 4;
  }

  u32 start, leading, stride, span;
};

warpgroup& own_warpgroup() {
  return in_flight().warpgroups[{this_thread().rank, threadIdx.x / warpgroup::size}];
}

warpgroup::member& self_in(warpgroup& team) { return team.members[threadIdx.x % warpgroup::size]; }

/// Calls `visit(register, sum)` for each accumulator. `sums` is column-major.
template <class Visit>
void each_accumulator(const warpgroup& team, std::vector<double>& sums, Visit visit) {
  for (unsigned thread = 0; thread < warpgroup::size; ++thread) {
    const unsigned lane = thread % 32;
    for (unsigned i = 0; i < 128; ++i) {
      const unsigned row = thread / 32 * 16 + lane / 4 + (i & 2) * 4;
      const unsigned column = i / 4 * 8 + lane % 4 * 2 + (i & 1);
      visit(team.members[thread].accumulators[i], sums[column * tile_rows + row]);
    }
  }
}

void finish_group(warpgroup& team) {
  const std::size_t end = team.groups[team.finished_groups++].end;
  if (team.finished_wgmmas == end) return;
  std::vector<double> sums(std::size_t{tile_rows} * tile_columns);
  each_accumulator(team, sums, [](float held, double& sum) { sum = held; });
  for (; team.finished_wgmmas < end; ++team.finished_wgmmas) {
    const product& next = team.products[team.finished_wgmmas];
    if (!next.accumulate) std::ranges::fill(sums, 0);
    add_product(sums, {operand_layout(next.a).read(tile_rows), tile_rows, tile_depth, true},
                {operand_layout(next.b).read(tile_columns), tile_depth, tile_columns, false});
    ++state().wgmma_count;
  }
  each_accumulator(team, sums, [](float& held, double sum) { held = static_cast<float>(sum); });
}

void await_groups(std::size_t pending) {
  warpgroup& team = own_warpgroup();
  const warpgroup::member& self = self_in(team);
  while (team.finished_groups + pending < self.groups) {
    // A wgmma belongs to the whole warpgroup, so it cannot finish before all have issued it.
    if (team.groups[team.finished_groups].commits == warpgroup::size)
      finish_group(team);
    else
      sleep_in(team.waiting);
  }
}

void resize_registers(int count, bool grow) {
  insist(count >= 24 && count <= 256 && count % 8 == 0, "asks for ", count, " registers");
  register_pool& pool = in_flight().registers[this_thread().rank];
  int& own = pool.resized.try_emplace(threadIdx.x, registers_a_thread).first->second;
  insist(grow ? count >= own : count <= own, "cannot go from ", own, " to ", count,
         " registers that way");
  while (pool.spare < count - own) sleep_in(pool.waiting);
  pool.spare -= count - std::exchange(own, count);
  if (!grow && ++pool.donors % warpgroup::size == 0) wake(pool.waiting);
}

}  // namespace
}  // namespace simulator

namespace berth::detail::hopper {

using namespace simulator;

void fence_accumulators() { self_in(own_warpgroup()).fenced = true; }

void multiply(float (&d)[128], u64 a, u64 b, int accumulate) {
  warpgroup& team = own_warpgroup();
  warpgroup::member& self = self_in(team);
  insist(self.fenced, "starts a product without a fence for its accumulators");
  insist(self.accumulators == d || self.products == team.finished_wgmmas,
         "has products under way in two sets of accumulators, which is not simulated");
  self.accumulators = d;
  if (self.products == team.products.size()) {
    const std::array operands{operand_layout(a).range(tile_rows),
                              operand_layout(b).range(tile_columns)};
    for (const shared_range& operand : operands) check_conflicts(operand, false, "a product");
    team.products.push_back({a, b, accumulate != 0, operands});
  }
  const product& shared = team.products[self.products++];
  insist(shared.a == a && shared.b == b && shared.accumulate == (accumulate != 0),
         "starts another product than the rest of its warpgroup");
}

void commit_wgmma() {
  warpgroup& team = own_warpgroup();
  warpgroup::member& self = self_in(team);
  if (self.groups == team.groups.size()) team.groups.push_back({.end = self.products});
  warpgroup::group& group = team.groups[self.groups++];
  insist(group.end == self.products, "commits other products than the rest of its warpgroup");
  if (++group.commits == warpgroup::size) wake(team.waiting);
}

template <int Pending>
void await_wgmma() {
  await_groups(Pending);
}
template void await_wgmma<0>();
template void await_wgmma<1>();
template void await_wgmma<2>();

void await_accumulators(float (& /*d*/)[128]) {
  await_groups(0);
  self_in(own_warpgroup()).fenced = false;  // the thread is about to use them itself
}

template <int Count>
void shrink_registers() {
  resize_registers(Count, false);
}
template void shrink_registers<40>();

template <int Count>
void grow_registers() {
  resize_registers(Count, true);
}
template void grow_registers<232>();
template void grow_registers<240>();

float power_of_two(float x) {
  const float power = std::exp2(x);
  return std::fpclassify(power) == FP_SUBNORMAL ? 0 : power;
}

}  // namespace berth::detail::hopper
