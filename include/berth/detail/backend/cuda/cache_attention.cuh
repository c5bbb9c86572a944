// Split-KV decode attention, in the manner of FlashInfer. A block reads its part of the KV cache
// once for all query heads of a GQA group. The lanes lie along the head, with q in registers, and
// each group of lanes keeps an online softmax over its own keys.
#pragma once

#include <berth/detail/backend/cuda/decoding_plans.hpp>
#include <berth/detail/backend/cuda/skeleton.cuh>

namespace berth::detail::split_kv {

using plan = cache_attention_plan;
using partial = partial_attention<cuda_team::width>;

/// Eight values in the KV cache's own type.
template <class T>
struct stored_pack {
  static constexpr int accesses = sizeof(T) / 2;
  pack<uint4, accesses> bits;

  __device__ static stored_pack at(const T* from) {
    return {generate<accesses>([&](int i) { return reinterpret_cast<const uint4*>(from)[i]; })};
  }

  __device__ pack<float, 8> values() const {
    return each([](T value) { return static_cast<float>(value); }, same_bits<pack<T, 8>>(bits));
  }
};

/// A thread's eight columns of `Heads` query heads.
template <class T, int Heads>
struct heads_state {
  static constexpr int in_flight = plan::keys_in_flight;
  using scores = pack<pack<float, in_flight>, Heads>;

  pack<pack<float, 8>, Heads> q;  ///< scaled
  pack<partial, Heads> found;

  /// Attends to `count` keys in adjacent slots. The pointers are to the thread's columns of the
  /// first. Every thread of the block runs the same iterations, as the shuffles require.
  __device__ void attend(const cache_attention_kernel& job, int lanes, const T* keys,
                         const T* values, int count) {
    const int groups = plan::threads / lanes, own = static_cast<int>(threadIdx.x) / lanes;
    const auto d = static_cast<int>(job.cache.size);
    BERTH_NO_UNROLL
    for (int first = own; first - own < count; first += in_flight * groups) {
      // Clamped rather than skipped, so that all loads are in flight at once.
      const auto offsets = generate<in_flight>(
          [&](int j) { return i64{smaller(first + j * groups, count - 1)} * d; });
      const auto k = each([&](i64 at) { return stored_pack<T>::at(keys + at); }, offsets);
      const auto v = each([&](i64 at) { return stored_pack<T>::at(values + at); }, offsets);
      scores all = scores_of(k, lanes);
      if (job.rule.softcap != 0) for_each(all, [&](float& s, int) { s = job.capped(s); });
      for_each(all, [&](float& s, int j) { s = first + j * groups < count ? s : -infinity; });
      add(all, v);
    }
  }

  template <class F>
  __device__ static void for_each(scores& all, F f) {
    BERTH_UNROLL
    for (int h = 0; h < Heads; ++h) {
      BERTH_UNROLL
      for (int j = 0; j < in_flight; ++j) f(all[h][j], j);
    }
  }

  __device__ scores scores_of(const pack<stored_pack<T>, in_flight>& keys, int lanes) const {
    scores all{};
    BERTH_UNROLL
    for (int j = 0; j < in_flight; ++j) {
      const pack<float, 8> key = keys[j].values();
      BERTH_UNROLL
      for (int h = 0; h < Heads; ++h) {
        BERTH_UNROLL
        for (int i = 0; i < 8; ++i) all[h][j] += q[h][i] * key[i];
      }
    }
    BERTH_UNROLL
    for (int distance = 1; distance < warp_size; distance *= 2) {
      if (distance >= lanes) break;
      for_each(all, [=](float& s, int) { s += __shfl_xor_sync(~0U, s, distance); });
    }
    return all;
  }

  __device__ void add(scores all, const pack<stored_pack<T>, in_flight>& values) {
    BERTH_UNROLL
    for (int h = 0; h < Heads; ++h) {
      const float top =
          fmaxf(found[h].top, fold(all[h], [](float a, float b) { return fmaxf(a, b); }));
      const float shrink = fast_exponential(found[h].top - top);
      all[h] = each([top](float s) { return fast_exponential(s - top); }, all[h]);
      found[h] = {top, shrink * found[h].sum + total(all[h]), scaled(found[h].mixed, shrink)};
    }
    BERTH_UNROLL
    for (int j = 0; j < in_flight; ++j) {
      const pack<float, 8> value = values[j].values();
      BERTH_UNROLL
      for (int h = 0; h < Heads; ++h) {
        BERTH_UNROLL
        for (int i = 0; i < 8; ++i) found[h].mixed[i] += all[h][j] * value[i];
      }
    }
  }
};

template <class T, int Heads>
__global__ void __launch_bounds__(plan::threads, Heads == 4 && sizeof(T) == 2 ? 3 : 2)
    kernel(const __grid_constant__ cache_attention_kernel job,
           const __grid_constant__ plan config) {
  const auto own = job.unit_at(static_cast<int>(blockIdx.x) / config.passes);
  const i64 d = job.cache.size, skipped = i64{static_cast<int>(blockIdx.x) % config.passes} * Heads;
  const i64 first_head = own.key_head * job.group() + skipped;
  const auto heads = static_cast<int>(smaller<i64>(job.group() - skipped, Heads));
  const int lane = static_cast<int>(threadIdx.x) % config.lanes;
  const i64 column = 8 * i64{lane};

  // A lane beyond the head's size has zeros for q, and repeats the last columns of the cache.
  heads_state<T, Heads> state;
  const view queries{job.q.first.as<T>() + own.sequence * job.q.stride + first_head * d,
                     dtype_of<T>};
  BERTH_UNROLL
  for (int h = 0; h < Heads; ++h) {
    state.q[h] = {};
    if (h < heads && column < d)
      state.q[h] = scaled(cuda_team{}.load(queries + (h * d + column), 8), job.rule.scale);
  }
  // If several blocks share the unit, each stores the same values before it reads them.
  if (own.has_newest) job.store_newest(cuda_team{}, own);
  __syncthreads();
  const cached_sequence& sequence = job.cache.sequences[own.sequence];
  for (key_range rest = own.keys; rest.first < rest.end;) {
    const slot_run run = sequence.run_of(rest);
    const T* keys = job.cache.at(own.key_head, run.first).template as<T>() + smaller(column, d - 8);
    state.attend(job, config.lanes, keys, keys + job.cache.key_heads * job.cache.slots * d,
                 static_cast<int>(run.count));
    rest.first += run.count;
  }

  auto* all = dynamic_shared<partial>();
  BERTH_UNROLL
  for (int h = 0; h < Heads; ++h)
    all[h * plan::threads + static_cast<int>(threadIdx.x)] = state.found[h];
  __syncthreads();
  if (column >= d) return;
  BERTH_NO_UNROLL
  for (int h = static_cast<int>(threadIdx.x) / config.lanes; h < heads;
       h += plan::threads / config.lanes) {
    partial merged;
    BERTH_NO_UNROLL
    for (int at = lane; at < plan::threads; at += config.lanes)
      merged.merge(all[h * plan::threads + at]);
    job.store(cuda_team{}, own, first_head + h, column, merged);
  }
}

/// The fallback for head sizes that `kernel` does not support. A team takes a unit, and a thread
/// one pack of one query head's columns, for which it computes whole scores.
struct any_size {
  static constexpr bool by_row = true;
  static constexpr int max_threads = 128;
  cache_attention_kernel job;

  BERTH_HOST_DEVICE i64 packs() const { return divide_up(job.cache.size, cuda_team::width); }
  BERTH_HOST_DEVICE grid extent() const {
    return {job.extent().rows, job.group() * packs() * cuda_team::width};
  }

  __device__ void operator()(const cuda_team& team, i64 index) const {
    const auto own = job.unit_at(index);
    if (own.has_newest) job.store_newest(team, own);
    __syncthreads();
    each_number(team, 0, job.group() * packs(), [&](i64 item) {
      attend(team, own, own.key_head * job.group() + item / packs(),
             item % packs() * cuda_team::width);
    });
  }

  __device__ void attend(const cuda_team& team, const cache_attention_kernel::unit& own, i64 head,
                         i64 column) const {
    const cache_view& cache = job.cache;
    const i64 d = cache.size;
    const view query = job.q.row(own.sequence) + head * d;
    partial found;
    for (i64 position = own.keys.first; position < own.keys.end; ++position) {
      const i64 slot = cache.sequences[own.sequence].slot_of(position);
      const view key = cache.at(own.key_head, slot);
      const view value = cache.at(cache.key_heads + own.key_head, slot);
      float score = 0;
      for (i64 at = 0; at < d; at += cuda_team::width)
        score += dot(team.load(query + at, d - at), team.load(key + at, d - at));
      found.merge({job.capped(score * job.rule.scale), 1, team.load(value + column, d - column)});
    }
    job.store(team, own, head, column, found);
  }
};

template <class T>
auto kernel_for(int heads) {
  return heads == 4 ? kernel<T, 4> : kernel<T, 8>;
}

inline void launch(cuda_device& target, const cache_attention_kernel& job) {
  if (!plan::takes(job)) return run_on_gpu(target, any_size{job});
  const plan config = plan::of(job);
  const dtype type = job.cache.first.type;
  const auto chosen = type == dtype::bf16  ? kernel_for<bf16>(config.heads)
                      : type == dtype::f16 ? kernel_for<f16>(config.heads)
                                           : kernel<float, 4>;
  const auto shared = sizeof(partial) * plan::threads * static_cast<std::size_t>(config.heads);
  launch_kernel(target, chosen, {job.extent().rows * config.passes, plan::threads, shared}, job,
                config);
}

/// Merges the splits. It is a template because a kernel cannot be inline.
template <class Job>
__global__ void __launch_bounds__(merge_splits_plan::threads)
    merge(const __grid_constant__ Job job, int lanes) {
  const i64 packs_in_row = divide_up(job.size.columns, cuda_team::width);
  const i64 item = (i64{blockIdx.x} * merge_splits_plan::threads + threadIdx.x) / lanes;
  const int lane = static_cast<int>(threadIdx.x) % lanes;
  // Threads beyond the last row repeat it, since the shuffles need whole warps.
  const i64 row = item / packs_in_row, column = (item - row * packs_in_row) * cuda_team::width;
  partial all = job.merged(cuda_team{}, smaller(row, job.size.rows - 1), column, lane, lanes);
  for (int distance = 1; distance < lanes; distance *= 2) {
    auto other = words_of<partial>::from(all);
    BERTH_UNROLL
    for (u32& word : other.words) word = __shfl_xor_sync(~0U, word, distance);
    all.merge(other.value(all));
  }
  if (lane == 0 && row < job.size.rows) job.store(cuda_team{}, row, column, all);
}

inline void launch_merge(cuda_device& target, const merge_splits_kernel& job) {
  const auto config = merge_splits_plan::of(job);
  launch_kernel(target, merge<merge_splits_kernel>, {config.blocks, merge_splits_plan::threads},
                job, config.lanes);
}

}  // namespace berth::detail::split_kv
