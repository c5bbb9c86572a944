// mma.sync and ldmatrix: the lanes of a warp pool their operands, and each computes its own part.
#include <berth/detail/backend/cuda/mma.cuh>

#include <cstring>
#include <simulator/runtime/machine.hpp>

namespace simulator {
namespace {

using berth::detail::pack;
using berth::detail::u32;

struct warp_operands {
  float a[16][16], b[8][16];
};

/// Of the running block. A warp's calls alternate between two sets of operands, so that one barrier
/// a call keeps a fast lane from overwriting what a slow one still reads.
struct pooled_operands {
  warp_operands of_warp[32][2];
  unsigned turn[32];
};

template <class T>
void multiply(pack<float, 4>& d, pack<u32, 4> a, pack<u32, 2> b) {
  thread_local pooled_operands pool{};
  const unsigned warp = threadIdx.x / 32, g = lane() / 4, t = lane() % 4, turn = pool.turn[warp];
  warp_operands& own = pool.of_warp[warp][turn];
  const auto spread = [t](u32 word, float* row, unsigned half) {
    const auto pair = berth::detail::same_bits<pack<T, 2>>(word);
    row[8 * half + 2 * t] = pair[0];
    row[8 * half + 2 * t + 1] = pair[1];
  };
  for (unsigned i = 0; i < 4; ++i) spread(a.lanes[i], own.a[g + i % 2 * 8], i / 2);
  for (unsigned i = 0; i < 2; ++i) spread(b.lanes[i], own.b[g], i);
  __syncwarp();
  pool.turn[warp] = 1 - turn;
  if (g == 0 && t == 0) ++state().mma_count;
  for (unsigned i = 0; i < 4; ++i) {
    double sum = d.lanes[i];
    for (int k = 0; k < 16; ++k) sum += double{own.a[g + i / 2 * 8][k]} * own.b[2 * t + i % 2][k];
    d.lanes[i] = static_cast<float>(sum);
  }
}

}  // namespace
}  // namespace simulator

namespace berth::detail {

void warp_multiply(bf16 /*type*/, pack<float, 4>& d, pack<u32, 4> a, pack<u32, 2> b) {
  if (simulator::state().model.capability < 80) simulator::trap("multiplies bf16 before sm_80");
  simulator::multiply<bf16>(d, a, b);
}

void warp_multiply(f16 /*type*/, pack<float, 4>& d, pack<u32, 4> a, pack<u32, 2> b) {
  simulator::multiply<f16>(d, a, b);
}

pack<u32, 4> load_fragments(const void* row, bool transposed) {
  using half = std::uint16_t;
  // The lanes' rows alternate between two sets, as the operands do.
  thread_local half rows[32][2][32][8];
  thread_local unsigned turns[32];
  if (reinterpret_cast<std::uintptr_t>(row) % 16 != 0) simulator::trap("loads a misaligned matrix");
  const unsigned warp = threadIdx.x / 32, lane = simulator::lane(), turn = turns[warp];
  auto& own = rows[warp][turn];
  std::memcpy(own[lane], row, sizeof own[lane]);
  __syncwarp();
  turns[warp] = 1 - turn;
  return generate<4>([&](int matrix) {
    return same_bits<u32>(generate<2>([&](int i) {
      const int g = static_cast<int>(lane / 4), column = static_cast<int>(lane % 4) * 2 + i;
      return transposed ? own[8 * matrix + column][g] : own[8 * matrix + g][column];
    }));
  });
}

}  // namespace berth::detail
