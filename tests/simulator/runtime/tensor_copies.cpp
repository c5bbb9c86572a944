// Tensor maps and cp.async.bulk.tensor, after the driver's and the PTX manuals, for bf16 matrices.
#include <algorithm>
#include <cstring>
#include <simulator/runtime/in_flight.hpp>
#include <utility>

namespace simulator {
namespace {

using berth::detail::hopper::shared_address;

constexpr u64 encoded = 0x54'4D'41'20'6D'61'70'21;
constexpr u32 element_bytes = 2;
constexpr u32 piece_bytes = 16;

u32 span_of(CUtensorMapSwizzle swizzle) {
  switch (swizzle) {
    case CU_TENSOR_MAP_SWIZZLE_NONE: return piece_bytes;
    case CU_TENSOR_MAP_SWIZZLE_32B: return 32;
    case CU_TENSOR_MAP_SWIZZLE_64B: return 64;
    default: expect(swizzle == CU_TENSOR_MAP_SWIZZLE_128B, "that swizzle is not simulated");
  }
  return 128;
}

/// A copy between the box at `corner` and this block's memory at `shared`.
box_copy copy_of(const CUtensorMap& map, int2 corner, const void* shared) {
  tiled_matrix matrix{};
  std::memcpy(&matrix, &map, sizeof matrix);
  insist(matrix.mark == encoded, "uses a tensor map that was never encoded");
  const u32 address = shared_address(shared);
  // A swizzled box that starts inside a pattern would spill out of its own bytes.
  const u32 alignment = 8 * matrix.swizzle_span;
  insist(address % alignment == 0, "copies a box that is not aligned to ", alignment, " bytes");
  insist(corner.x % static_cast<int>(piece_bytes / element_bytes) == 0,
         "copies a box whose rows do not start at multiples of 16 bytes");
  return {matrix, corner,
          own_range(address, std::size_t{element_bytes} * matrix.box_columns * matrix.box_rows)};
}

/// Calls `move(offset in shared memory, global address, bytes)` for each 16 bytes of the box, cut
/// to what lies inside the tensor.
template <class Move>
void each_piece(const box_copy& copy, Move move) {
  const tiled_matrix& matrix = copy.matrix;
  constexpr long piece = piece_bytes / element_bytes;
  for (long y = 0; y < matrix.box_rows; ++y) {
    const long row = copy.corner.y + y;
    if (row < 0 || row >= matrix.rows) continue;
    for (long x = 0; x < matrix.box_columns; x += piece) {
      const long column = copy.corner.x + x;
      if (column < 0 || column >= matrix.columns) continue;
      const auto plain = static_cast<u32>((y * matrix.box_columns + x) * element_bytes);
      move(swizzled(copy.shared.begin + plain, matrix.swizzle_span) - copy.shared.begin,
           matrix.data + row * matrix.row_bytes + column * element_bytes,
           static_cast<std::size_t>(std::min(piece, matrix.columns - column) * element_bytes));
    }
  }
}

unsigned char* start_of(const shared_range& range) { return shared_at(range.rank, range.begin); }

void start_load(box_copy copy, unsigned rank, const u64& barrier) {
  copy.shared.rank = rank;
  barrier_state& target = barrier_in(rank, barrier);
  check_conflicts(copy.shared, true, "a load");
  // Until it has landed the memory holds anything, so a plain read of it gives NaN.
  std::memset(start_of(copy.shared), 0xFF, copy.shared.end - copy.shared.begin);
  in_flight().loads.push_back({copy, &target});
}

/// The stores of all but this thread's latest `pending` groups read their shared memory.
store_queue& read_stores(int pending) {
  store_queue& queue = in_flight().stores[this_thread()];
  for (auto store = queue.stores.rbegin(); store != queue.stores.rend(); ++store) {
    if (store->has_read) break;
    if (store->group >= queue.groups - pending) continue;
    insist(std::memcmp(store->bytes.data(), start_of(store->shared), store->bytes.size()) == 0,
           "finds that shared memory changed while a store was still reading it");
    store->has_read = true;
  }
  return queue;
}

u32& fenced_lanes() { return in_flight().fenced_lanes[{this_thread().rank, threadIdx.x / 32}]; }

}  // namespace

void land(const box_load& load) {
  unsigned char* shared = start_of(load.shared);
  const u32 bytes = load.shared.end - load.shared.begin;
  std::memset(shared, 0, bytes);
  each_piece(load, [shared](u32 offset, const char* global, std::size_t count) {
    std::memcpy(shared + offset, global, count);
  });
  load.barrier->missing_bytes -= bytes;
  load.barrier->settle();
}

void write_box(const box_store& store) {
  each_piece(store, [&](u32 offset, char* global, std::size_t count) {
    std::memcpy(global, &store.bytes[offset], count);
  });
}

CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                           const cuuint64_t* extents, const cuuint64_t* strides,
                           const cuuint32_t* box, const cuuint32_t* steps,
                           CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion /*promotion*/, CUtensorMapFloatOOBfill fill) {
  const cudaError_t status = query("cuTensorMapEncodeTiled", [&] {
    expect(state().model.capability >= 90, "this GPU has no tensor maps");
    expect(type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 && rank == 2 && steps[0] == 1 &&
               steps[1] == 1 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
               fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
           "only plain bf16 matrices are simulated");
    expect(reinterpret_cast<std::uintptr_t>(map) % 64 == 0, "the map is not aligned to 64 bytes");
    expect(reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && strides[0] % 16 == 0,
           "the rows are not aligned to 16 bytes");
    for (const int axis : {0, 1}) {
      expect(extents[axis] >= 1 && extents[axis] <= u64{1} << 32, "an extent is ", extents[axis]);
      expect(box[axis] >= 1 && box[axis] <= 256, "an extent of the box is ", box[axis]);
    }
    expect(strides[0] >= extents[0] * element_bytes && strides[0] < u64{1} << 40, "rows of ",
           extents[0], " elements cannot be ", strides[0], " bytes apart");
    const u32 span = span_of(swizzle);
    const u32 box_row = box[0] * element_bytes;
    expect(box_row % piece_bytes == 0 && (span == piece_bytes || box_row == span),
           "a box's row of ", box_row, " bytes does not fit the swizzle");
    memory_on(current_gpu, data, (extents[1] - 1) * strides[0] + extents[0] * element_bytes);
    const tiled_matrix matrix{.mark = encoded,
                              .data = static_cast<char*>(data),
                              .columns = static_cast<long>(extents[0]),
                              .rows = static_cast<long>(extents[1]),
                              .row_bytes = static_cast<long>(strides[0]),
                              .box_columns = box[0],
                              .box_rows = box[1],
                              .swizzle_span = span};
    *map = {};
    std::memcpy(map, &matrix, offsetof(tiled_matrix, swizzle_span) + sizeof matrix.swizzle_span);
  });
  return status == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace simulator

namespace berth::detail::hopper {

using namespace simulator;

void load_box(void* to, const CUtensorMap& map, int2 corner, u64& barrier) {
  start_load(copy_of(map, corner, to), this_thread().rank, barrier);
}

void multicast_box(void* to, const CUtensorMap& map, int2 corner, u64& barrier,
                   std::uint16_t blocks) {
  for (unsigned rank = 0; rank < 16; ++rank) {
    if ((blocks >> rank & 1) != 0) start_load(copy_of(map, corner, to), rank, barrier);
  }
}

void fence_for_stores() { fenced_lanes() |= 1U << threadIdx.x % 32; }

void store_box(const CUtensorMap& map, int2 corner, const void* from) {
  const box_copy copy = copy_of(map, corner, from);
  insist(corner.x >= 0 && corner.y >= 0, "stores a box that starts before its tensor");
  // Plain writes are not seen here, so the writers are taken to be the issuing thread's warp.
  insist(std::exchange(fenced_lanes(), 0) == ~0U, "starts a store before its warp's proxy fence");
  check_conflicts(copy.shared, false, "a store");
  store_queue& queue = in_flight().stores[this_thread()];
  const unsigned char* first = start_of(copy.shared);
  queue.stores.push_back(
      {copy, {first, first + (copy.shared.end - copy.shared.begin)}, queue.groups});
}

void commit_stores() { ++in_flight().stores[this_thread()].groups; }

template <int Pending>
void await_store_reads() {
  read_stores(Pending);
}
template void await_store_reads<0>();
template void await_store_reads<1>();
template void await_store_reads<2>();

void await_stores() {
  auto& stores = read_stores(0).stores;
  for (; !stores.empty() && stores.front().has_read; stores.pop_front()) write_box(stores.front());
}

}  // namespace berth::detail::hopper
