// Skinny GEMM with quantized weights. Codes go from memory to registers in 16-byte loads, a step
// ahead of their use, and are dequantized there. x is staged in shared memory. `few_rows_plan` has
// the tiling.
//
// The order of a dot product's terms is free. So a lane's adjacent codes serve as whichever columns
// the tensor cores expect of that lane, x is permuted to match, and no weight is repacked.
#pragma once

#include <berth/detail/backend/cuda/cluster.cuh>
#include <berth/detail/backend/cuda/code_reader.cuh>
#include <berth/detail/backend/cuda/decoding_plans.hpp>
#include <berth/detail/backend/cuda/mma.cuh>
#include <berth/detail/backend/cuda/skeleton.cuh>

namespace berth::detail::few_rows {

using plan = few_rows_plan;

inline constexpr int threads = plan::warps * warp_size;
inline constexpr int chunk_packs = plan::chunk / 8;
/// The floats between two rows of a block's partial sums. The padding avoids bank conflicts.
inline constexpr int sums_stride = plan::warps * plan::warp_outputs + 4;

/// The four lanes of a quad share their outputs: the quad's index in the warp, and those 8, 16 and
/// 24 further on.
__device__ inline int quad() { return static_cast<int>(threadIdx.x % warp_size / 4); }
__device__ inline int lane_in_quad() { return static_cast<int>(threadIdx.x % 4); }

/// A lane's accumulators, on the tensor cores. The weights are rounded to `T`, as a dequantized
/// matrix is.
template <class T>
struct tensor_core_sums {
  using element = T;
  static constexpr int most_rows = plan::tensor_core_rows;
  /// With this padding, two quads read two rows in one access.
  static constexpr int staged_stride = chunk_packs + 4;
  using staged_pack = uint4;

  __device__ static uint4 load(view x) { return *x.as<uint4>(); }

  /// `x` is the lane's pack in the first row. A lane without a row repeats the last.
  __device__ void add(const pack<pack<float, 8>, 4>& weights, const uint4* x, int rows) {
    const auto a = each([](const pack<float, 8>& values) { return in_pairs<T>(values); }, weights);
    BERTH_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && rows <= 8) break;
      const int offset = smaller(8 * half + quad(), rows - 1) * staged_stride;
      const uint4 staged = x[offset];
      const pack<u32, 4> b{staged.x, staged.y, staged.z, staged.w};
      BERTH_UNROLL
      for (int k = 0; k < 4; k += 2) {
        BERTH_UNROLL
        for (int o = 0; o < 4; o += 2) {
          warp_multiply(T{}, tiles[o + half], {a[o][k], a[o + 1][k], a[o][k + 1], a[o + 1][k + 1]},
                        {b[k], b[k + 1]});
        }
      }
    }
  }

  /// Writes the accumulators to the warp's 32 columns of the partial sums.
  __device__ void write(float* to) const {
    BERTH_UNROLL
    for (int tile = 0; tile < 4; ++tile) {
      BERTH_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = tile % 2 * 8 + 2 * lane_in_quad() + i % 2;
        to[row * sums_stride + tile / 2 * 16 + i / 2 * 8 + quad()] = tiles[tile][i];
      }
    }
  }

  pack<pack<float, 4>, 4> tiles{};  ///< of 16 outputs by 8 rows
};

/// A lane's accumulators on the CUDA cores, for x that the tensor cores do not take.
struct float_sums {
  using element = float;
  static constexpr int most_rows = plan::float_rows;
  static constexpr int staged_stride = chunk_packs;
  struct alignas(16) staged_pack {
    pack<float, 8> values;
  };

  __device__ static staged_pack load(view x) { return {cuda_team{}.load(x, 8)}; }

  __device__ void add(const pack<pack<float, 8>, 4>& weights, const staged_pack* x, int rows) {
    BERTH_UNROLL
    for (int row = 0; row < most_rows; ++row) {
      if (row > 0 && row >= rows) break;
      const staged_pack staged = x[i64{row} * staged_stride];
      BERTH_UNROLL
      for (int o = 0; o < 4; ++o) {
        BERTH_UNROLL
        for (int i = 0; i < 8; ++i) sums[row][o] += weights[o][i] * staged.values[i];
      }
    }
  }

  __device__ void write(float* to) const {
    BERTH_UNROLL
    for (int row = 0; row < most_rows; ++row) {
      BERTH_UNROLL
      for (int o = 0; o < 4; ++o) {
        float sum = sums[row][o];
        sum += __shfl_xor_sync(~0U, sum, 1);
        sum += __shfl_xor_sync(~0U, sum, 2);
        if (lane_in_quad() == 0) to[row * sums_stride + 8 * o + quad()] = sum;
      }
    }
  }

  pack<pack<float, 4>, most_rows> sums{};
};

/// The scale of pack `i` of a lane's load, which has one scale or two.
template <class Scale>
__device__ Scale scale_for(const Scale& scale, int /*i*/) {
  return scale;
}
__device__ inline float scale_for(const pack<float, 2>& scales, int i) { return scales[i / 2]; }

/// A lane's four rows of a weight. `Rounds` is false where the sums' own rounding is all they need.
template <weight_coding Coding, class Sums, bool Rounds>
class weight_rows {
  using reader = code_reader<Coding>;

 public:
  static constexpr int lane_packs = plan::lane_columns(Coding) / 8, step_packs = 4 * lane_packs;

  struct loaded {
    pack<uint4, 4> codes;
    pack<typename reader::stored_scale, 4> scales;
  };

  /// Outputs beyond the weight repeat its last.
  __device__ weight_rows(const few_rows_weight& weight, i64 expert, i64 inputs, i64 first_output)
      : reader_(weight.codes.of<typename reader::codes_type>(expert), inputs),
        rows_(generate<4>([&](int o) {
          const i64 output = smaller(first_output + (8 * o + quad()), weight.outputs - 1);
          return reader_.row_at(static_cast<u32>(output));
        })),
        last_(static_cast<int>(inputs / 8) - lane_packs) {}

  /// Beyond the row's end a lane repeats its last codes, and x has zeros.
  __device__ loaded load(int step) const {
    const auto at =
        static_cast<u32>(smaller(step * step_packs + lane_in_quad() * lane_packs, last_));
    loaded out;
    BERTH_UNROLL
    for (int o = 0; o < 4; ++o) {
      out.codes[o] = __ldg(reinterpret_cast<const uint4*>(reader_.address(rows_[o], at)));
      out.scales[o] = reader_.load_scale(rows_[o], at);
    }
    return out;
  }

  /// `x` is the lane's first staged pack of that step.
  __device__ void multiply(Sums& sums, const loaded& from, const typename Sums::staged_pack* x,
                           int rows) const {
    const auto scales = generate<4>([&](int o) { return reader_.scale_of(from.scales[o]); });
    BERTH_UNROLL
    for (int i = 0; i < lane_packs; ++i) {
      const auto values = generate<4>([&](int o) {
        const auto codes = same_bits<pack<typename reader::pack_codes, lane_packs>>(from.codes[o]);
        const auto exact = reader_.values(codes[i], scale_for(scales[o], i));
        return Rounds ? rounded_for<typename Sums::element>(reader_.rounding(), exact) : exact;
      });
      sums.add(values, x + 4 * i64{i}, rows);
    }
  }

 private:
  reader reader_;
  pack<code_row, 4> rows_;
  int last_;
};

/// The bytes of shared memory that hold x.
template <class Sums>
inline constexpr std::size_t staged_bytes =
    sizeof(typename Sums::staged_pack) * Sums::staged_stride * Sums::most_rows;

/// In act-order each value has its own scale. So all warps of a block take the same 32 outputs, and
/// their scales wait in shared memory after x. One 16-byte load serves a lane's four rows. A word
/// is the scale as a float, with the zero point in its empty low byte.
template <class Sums, bool Rounds>
class weight_rows<weight_coding::indexed4, Sums, Rounds> {
  using reader = code_reader<weight_coding::indexed4>;

 public:
  static constexpr int lane_packs = 4, step_packs = 4 * lane_packs;

  struct loaded {
    pack<uint4, 4> codes;
    u32 at;
  };

  /// All threads of the block call it, and pass a barrier before they multiply.
  __device__ weight_rows(const few_rows_weight& weight, i64 expert, i64 inputs, i64 first_output)
      : reader_(weight.codes.of<affine_codes>(expert), inputs),
        rows_(generate<4>([&](int o) { return row_of(weight, first_output + (8 * o + quad())); })),
        last_(static_cast<int>(inputs / 8) - lane_packs) {
    const u32 place = threadIdx.x % warp_size;  // quad * 4 + o
    const code_row row = row_of(weight, first_output + (place % 4 * 8 + place / 4));
    for (u32 group = threadIdx.x / warp_size; group < weight.codes.affine.groups;
         group += plan::warps) {
      const auto stored = reader_.load_group(row.first_scale + group);
      table()[group * warp_size + place] =
          same_bits<u32>(reader_.affine_reader::scale_of(stored).factor) | stored.zero;
    }
  }

  __device__ loaded load(int step) const {
    loaded out;
    out.at = static_cast<u32>(smaller(step * step_packs + lane_in_quad() * lane_packs, last_));
    BERTH_UNROLL
    for (int o = 0; o < 4; ++o)
      out.codes[o] = __ldg(reinterpret_cast<const uint4*>(reader_.address(rows_[o], out.at)));
    return out;
  }

  __device__ void multiply(Sums& sums, const loaded& from, const typename Sums::staged_pack* x,
                           int rows) const {
    BERTH_UNROLL
    for (int i = 0; i < lane_packs; ++i) {
      const uint4 groups = reader_.load_groups(from.at + static_cast<u32>(i));
      pack<pack<float, 8>, 4> values;
      BERTH_UNROLL
      for (int lane = 0; lane < 8; ++lane) {
        const uint4* own = reinterpret_cast<const uint4*>(table()) + quad();
        const uint4 found = own[u64{reader::group_in(groups, lane)} * 8];
        const auto words = same_bits<pack<u32, 4>>(found);
        BERTH_UNROLL
        for (int o = 0; o < 4; ++o) {
          values[o][lane] =
              reader::value(same_bits<pack<u32, 4>>(from.codes[o])[i], lane,
                            {same_bits<float>(words[o] & ~255U), biased_byte(words[o], 0)});
        }
      }
      BERTH_UNROLL
      for (int o = 0; o < 4 && Rounds; ++o) values[o] = rounded(values[o]);
      sums.add(values, x + 4 * i64{i}, rows);
    }
  }

 private:
  __device__ static u32* table() { return dynamic_shared<u32>() + staged_bytes<Sums> / 4; }

  /// A launch's weights have one type of scales. So on the tensor cores `Rounds` tells which, and
  /// no branch keeps more values in registers.
  __device__ pack<float, 8> rounded(const pack<float, 8>& values) const {
    using element = typename Sums::element;
    if constexpr (std::is_same_v<element, float>)
      return rounded_for<float>(reader_.rounding(), values);
    else
      return rounded_as<std::conditional_t<std::is_same_v<element, f16>, bf16, f16>>(values);
  }

  __device__ code_row row_of(const few_rows_weight& weight, i64 output) const {
    return reader_.row_at(static_cast<u32>(smaller(output, weight.outputs - 1)));
  }

  reader reader_;
  pack<code_row, 4> rows_;
  int last_;
};

/// Copies `count` packs of some rows of x to shared memory, from the pack `first` on. Within a
/// step they are reordered so that the lanes of a quad read adjacent ones.
template <class Sums, int LanePacks>
__device__ void stage(const few_rows_kernel& job, i64 first_row, int rows, int first, int count) {
  using staged_pack = typename Sums::staged_pack;
  constexpr int rows_at_once = threads / chunk_packs;
  const int at = static_cast<int>(threadIdx.x % chunk_packs);
  const int own_row = static_cast<int>(threadIdx.x / chunk_packs);
  if (at >= count) return;
  const int in_step = at % (4 * LanePacks);
  const int place = at - in_step + in_step % LanePacks * 4 + in_step / LanePacks;
  const i64 column = 8 * i64{first + at};
  const view from = job.x.row(first_row + own_row) + column;
  const i64 distance = rows_at_once * job.x.stride;
  const auto packs = generate<Sums::most_rows / rows_at_once>([&](int i) {
    const bool there = own_row + i * rows_at_once < rows && column < job.inputs;
    return there ? Sums::load(from + i * distance) : staged_pack{};
  });
  BERTH_UNROLL
  for (int i = 0; i < Sums::most_rows / rows_at_once; ++i)
    dynamic_shared<staged_pack>()[(own_row + i * rows_at_once) * Sums::staged_stride + place] =
        packs[i];
}

/// Adds up the partial sums of all warps of the cluster, in a fixed order, and stores them.
__device__ inline void finish(const few_rows_kernel& job, const plan& config,
                              const few_rows_kernel::tile& tile, i64 first_row, int rows) {
  const int width = config.across * plan::warp_outputs;
  const cluster_team team{config.cluster};
  const int output = static_cast<int>(threadIdx.x) % width, rows_at_once = threads / width;
  if (tile.first_output + output >= job.weights[tile.weight].outputs) return;
  BERTH_NO_UNROLL
  for (int row = team.rank() * rows_at_once + static_cast<int>(threadIdx.x) / width; row < rows;
       row += config.cluster * rows_at_once) {
    float sum = 0;
    BERTH_NO_UNROLL
    for (int part = 0; part < config.cluster; ++part) {
      const float* own = team.in_block(part, dynamic_shared<float>()) + i64{row} * sums_stride;
      BERTH_NO_UNROLL
      for (int at = output; at < plan::warps * plan::warp_outputs; at += width) sum += own[at];
    }
    job.store(first_row + row, tile.first_column + output, sum);
  }
}

template <weight_coding Coding, class Sums, bool Rounds>
__global__ void __launch_bounds__(threads, 2)
    kernel(const __grid_constant__ few_rows_kernel job, const __grid_constant__ plan config) {
  using rows_type = weight_rows<Coding, Sums, Rounds>;
  constexpr int step_packs = rows_type::step_packs, chunk_steps = chunk_packs / step_packs;
  const int item = static_cast<int>(blockIdx.x) / config.cluster;
  const row_group group = job.group_at(item / config.tiles);
  if (group.rows == 0) return;  // the whole cluster leaves, so no barrier waits for it
  const auto tile = job.tile_at(item % config.tiles, i64{config.across} * plan::warp_outputs);
  const int warp = static_cast<int>(threadIdx.x / warp_size), along = plan::warps / config.across;
  const rows_type weight(job.weights[tile.weight], group.expert, job.inputs,
                         tile.first_output + i64{warp % config.across} * plan::warp_outputs);
  const cluster_team team{config.cluster};
  const int first = team.rank() * config.block_steps;
  const int end = smaller(first + config.block_steps, config.steps);

  for (i64 done = 0; done < group.rows; done += Sums::most_rows) {
    const auto rows = static_cast<int>(smaller<i64>(group.rows - done, Sums::most_rows));
    Sums sums;
    int step = first + warp / config.across;
    auto next = weight.load(step);
    for (int start = first; start < end; start += chunk_steps) {
      const int stop = smaller(start + chunk_steps, end);
      stage<Sums, rows_type::lane_packs>(job, group.first + done, rows, start * step_packs,
                                         (stop - start) * step_packs);
      __syncthreads();
      BERTH_NO_UNROLL
      for (; step < stop; step += along) {
        const auto current = next;
        if (step + along < end) next = weight.load(step + along);
        const int at = (step - start) * step_packs + lane_in_quad();
        weight.multiply(sums, current, dynamic_shared<typename Sums::staged_pack>() + at, rows);
      }
      __syncthreads();  // the next chunk overwrites x, and at the end the sums do
    }
    sums.write(dynamic_shared<float>() + i64{warp} * plan::warp_outputs);
    team.sync();
    finish(job, config, tile, group.first + done, rows);
    team.sync();  // no block ends or goes on while another reads its sums
  }
}

/// The fallback for sizes that `kernel` does not support: a team per output, one value at a time.
struct any_size {
  static constexpr bool by_row = true;
  static constexpr int max_threads = 128;
  few_rows_kernel job;

  BERTH_HOST_DEVICE grid extent() const { return job.extent(); }

  __device__ void operator()(const cuda_team& team, i64 item) const {
    const i64 outputs = job.tiles(1);
    const row_group group = job.group_at(item / outputs);
    const auto tile = job.tile_at(item % outputs, 1);
    const few_rows_weight& w = job.weights[tile.weight];
    for (i64 done = 0; done < group.rows; done += plan::float_rows) {
      const i64 rows = smaller<i64>(group.rows - done, plan::float_rows);
      pack<float, plan::float_rows> sums{};
      each_number(team, 0, job.inputs, [&](i64 at) {
        const float value =
            w.codes.values<1>(group.expert, job.inputs, tile.first_output, at, 1)[0];
        BERTH_UNROLL
        for (int r = 0; r < plan::float_rows; ++r)
          if (r < rows) sums[r] += value * job.x.row(group.first + done + r).number(at);
      });
      sums = team.reduce(sums, [](auto a, auto b) { return each(add_values{}, a, b); });
      BERTH_UNROLL
      for (int r = 0; r < plan::float_rows; ++r)
        if (r < rows && team.leader())
          job.store(group.first + done + r, tile.first_column, sums[r]);
    }
  }
};

/// Returns false if the GPU, or the code that it would run, is older than `capability`.
template <weight_coding Coding, class Sums, bool Rounds>
bool launch_as(cuda_device& target, const few_rows_kernel& job, int capability) {
  const auto chosen = kernel<Coding, Sums, Rounds>;
  if (capability > 0 && !compiled_for(target, chosen, capability)) return false;
  const plan config = plan::of(job, compiled_for(target, chosen, 90));
  static_assert(staged_bytes<Sums> >= sizeof(float) * sums_stride * Sums::most_rows);
  const auto scales = static_cast<std::size_t>(plan::indexed_groups(job)) * warp_size * sizeof(u32);
  launch_kernel(target, chosen,
                {config.blocks, threads, staged_bytes<Sums> + scales,
                 cluster_team::launch_size(config.cluster)},
                job, config);
  return true;
}

template <weight_coding Coding, class T>
bool launch_on_tensor_cores(cuda_device& target, const few_rows_kernel& job, int capability) {
  if (job.x.first.type != dtype_of<T> || job.x.stride % 8 != 0 ||
      reinterpret_cast<std::uintptr_t>(job.x.first.data) % sizeof(uint4) != 0) {
    return false;
  }
  bool rounds = false;
  for (int i = 0; i < job.count; ++i) {
    const dtype through = job.weights[i].codes.visit([](const auto& own) { return own.rounding; });
    rounds = rounds || (through != dtype::f32 && through != dtype_of<T>);
  }
  return rounds ? launch_as<Coding, tensor_core_sums<T>, true>(target, job, capability)
                : launch_as<Coding, tensor_core_sums<T>, false>(target, job, capability);
}

template <weight_coding Coding>
void launch_coded(cuda_device& target, const few_rows_kernel& job) {
  if (launch_on_tensor_cores<Coding, bf16>(target, job, 80)) return;
  if (launch_on_tensor_cores<Coding, f16>(target, job, 0)) return;
  launch_as<Coding, float_sums, true>(target, job, 0);
}

inline void launch(cuda_device& target, const few_rows_kernel& job) {
  require(job.coding != weight_coding::plain, "few rows: on a GPU, a plain weight goes to cuBLAS");
  if (!plan::takes(job)) return run_on_gpu(target, any_size{job});
  using enum weight_coding;
  switch (job.coding) {
    case int8: return launch_coded<int8>(target, job);
    case e4m3: return launch_coded<e4m3>(target, job);
    case nvfp4: return launch_coded<nvfp4>(target, job);
    case affine4: return launch_coded<affine4>(target, job);
    case affine8: return launch_coded<affine8>(target, job);
    case indexed4: return launch_coded<indexed4>(target, job);
    default: return launch_coded<nibbles>(target, job);
  }
}

}  // namespace berth::detail::few_rows
