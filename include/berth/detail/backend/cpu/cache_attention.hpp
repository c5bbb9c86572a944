// Decode attention over the KV cache on a CPU. A unit reads its keys once and then its values once,
// for all query heads of a GQA group.
#pragma once

#include <berth/detail/backend/cpu/dot_gemm.hpp>
#include <berth/detail/backend/cpu/tile_gemm.hpp>
#include <berth/detail/backend/kernels/cache.hpp>

#include <vector>

namespace berth::detail {

#ifndef __CUDA_ARCH__
/// Queries and keys are multiplied as `T`.
template <class T>
class cache_attention_unit {
 public:
  cache_attention_unit(const cache_attention_kernel& job, i64 index)
      : job_(job),
        own_(job.unit_at(index)),
        sequence_(job.cache.sequences[own_.sequence]),
        size_(job.cache.size),
        depth_(round_up(size_, run)),
        keys_(larger<i64>(own_.keys.end - own_.keys.first, 0)),
        stride_(round_up(keys_ + dot_outputs, run)) {
    const i64 heads = job.group();
    scores_ = reinterpret_cast<float*>(thread_scratch<cache_attention_unit>(
        (heads * (stride_ + 2 * depth_) + value_block * depth_) * i64{sizeof(float)}));
    mixed_ = scores_ + heads * stride_;
    values_ = mixed_ + heads * depth_;
    queries_ = reinterpret_cast<T*>(values_ + value_block * depth_);
  }

  BERTH_SIMD void attend() const {
    const cpu_team<run> team;
    if (own_.has_newest) job_.store_newest(team, own_);
    score();
    std::vector<partial_attention<run>> found(static_cast<std::size_t>(job_.group()));
    for (i64 head = 0; auto& each : found) exponentiate(scores_ + head++ * stride_, each);
    mix();
    for (i64 head = 0; auto& each : found) {
      for (i64 at = 0; at < size_; at += run) {
        each.mixed = load(mixed_ + head * depth_ + at);
        job_.store(team, own_, own_.key_head * job_.group() + head, at, each);
      }
      ++head;
    }
  }

 private:
  static constexpr int run = dot_gemm<T>::padding;
  /// Rows of V that are converted to float at a time.
  static constexpr i64 value_block = 16;
  using floats = pack<float, run>;

  BERTH_SIMD static floats load(const float* from) {
    return generate<run>([from](int lane) { return from[lane]; });
  }

  slot_run slots_from(i64 key) const {
    return sequence_.run_of({own_.keys.first + key, own_.keys.end});
  }

  BERTH_SIMD void score() const {
    const view first = job_.q.row(own_.sequence) + own_.key_head * job_.group() * size_;
    for (i64 head = 0; head < job_.group(); ++head)
      read_padded(queries_ + head * depth_, depth_, first + head * size_, size_);
    for (i64 key = 0; key < keys_;) {
      const slot_run slots = slots_from(key);
      const stored_matrix k{slots.count, size_, {job_.cache.at(own_.key_head, slots.first), size_}};
      dot_gemm<T>{queries_, depth_, job_.group(), k, 0, slots.count, scores_ + key, stride_}.run();
      key += slots.count;
    }
  }

  /// Replaces one head's scores by the numerators of their softmax.
  BERTH_SIMD void exponentiate(float* scores, partial_attention<run>& found) const {
    const cpu_team<run> team;
    const float scale = job_.rule.scale;
    const i64 keys = keys_;
    floats top = generate<run>([&](int) { return found.top; }), sum{};
    for (i64 at = 0; at < keys; at += run) {
      floats s = scaled(load(scores + at), scale);
      if (job_.rule.softcap != 0) s = each([this](float x) { return job_.capped(x); }, s);
      const auto left = static_cast<int>(smaller<i64>(keys - at, run));
      s = generate<run>([&](int lane) { return pick(lane < left, s[lane], -infinity); });
      top = each(larger_value{}, top, s);
      team.store({scores + at, dtype::f32}, run, s);
    }
    const float peak = found.top = fold(top, larger_value{});
    for (i64 at = 0; at < keys; at += run) {
      const floats p =
          each([peak](float s) { return fast_exponential(s - peak); }, load(scores + at));
      sum = each(add_values{}, sum, p);
      team.store({scores + at, dtype::f32}, run, p);
    }
    found.sum = total(sum);
  }

  BERTH_SIMD void mix() const {
    std::fill_n(mixed_, job_.group() * depth_, 0.0F);
    for (i64 key = 0; key < keys_;) {
      const slot_run slots = slots_from(key);
      const view first = job_.cache.at(job_.cache.key_heads + own_.key_head, slots.first);
      const i64 row_bytes = size_ * static_cast<i64>(size_of(first.type));
      prefetcher next{first.as<u8>(), row_bytes << 8};
      for (i64 at = 0, asked = 0; at < slots.count; at += value_block) {
        const i64 until = smaller(at + 3 * value_block, slots.count);
        next.advance(until - std::exchange(asked, until));
        const i64 count = smaller(value_block, slots.count - at);
        multiply_tile<float>({scores_ + key + at, stride_, 1, widened(first + at * size_, count),
                              depth_, mixed_, depth_, job_.group(), depth_, count,
                              /*accumulate=*/true});
      }
      key += slots.count;
    }
  }

  /// `count` rows of V as padded floats.
  BERTH_SIMD const float* widened(view from, i64 count) const {
    if (size_ == depth_ && from.type == dtype::f32) return from.as<float>();
    if (size_ == depth_) read_elements(values_, from, count * size_, 1);
    for (i64 row = 0; row < count && size_ != depth_; ++row)
      read_padded(values_ + row * depth_, depth_, from + row * size_, size_);
    return values_;
  }

  const cache_attention_kernel& job_;
  cache_attention_kernel::unit own_;
  cached_sequence sequence_;
  i64 size_, depth_, keys_, stride_;
  float *scores_, *mixed_, *values_;  ///< [heads, stride], [heads, depth], [a block, depth]
  T* queries_;                        ///< [heads, depth]
};

template <class T>
void attend_to_cache(const cache_attention_kernel& job, i64 first, i64 last) {
  with_host_isa<widest_loops>([&](auto /*isa*/) {
    for (i64 index = first; index < last; ++index) cache_attention_unit<T>(job, index).attend();
  });
}
#endif

template <>
inline void run_on_cpu<cache_attention_kernel>(device& target, const void* erased) {
#ifndef __CUDA_ARCH__
  const auto& job = *static_cast<const cache_attention_kernel*>(erased);
  const grid size = job.extent();
  static_cast<cpu_device&>(target).enqueue_ranges(
      size.rows, size.columns * size.depth, [job](i64 first, i64 last) {
        if (multiplies_bf16(job.cache.first.type)) return attend_to_cache<bf16>(job, first, last);
        attend_to_cache<float>(job, first, last);
      });
#endif
}

}  // namespace berth::detail
