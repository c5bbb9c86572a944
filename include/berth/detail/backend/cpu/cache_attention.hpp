// The CPU's loop of `cache_attention_kernel`.
#pragma once

#include <berth/detail/backend/cpu/skeleton.hpp>
#include <berth/detail/backend/kernels/cache.hpp>

#include <vector>

namespace berth::detail {

/// Takes a unit's query heads one after another: first the scores, and then the values.
struct cache_attention_units {
  static constexpr bool by_row = true;
  using team_type = cpu_team<default_host_width>;
  cache_attention_kernel job;

  grid extent() const { return job.extent(); }

  void operator()(const team_type& team, i64 index) const {
    const cache_attention_kernel::unit own = job.unit_at(index);
    if (own.has_newest) job.store_newest(team, own);
    std::vector<float> weights(static_cast<std::size_t>(job.span));
    for (i64 head = own.key_head * job.group(); head < (own.key_head + 1) * job.group(); ++head)
      attend(team, own, head, weights.data());
  }

  void attend(const team_type& team, const cache_attention_kernel::unit& own, i64 head,
              float* weights) const {
    const cache_view& cache = job.cache;
    const cached_sequence sequence = cache.sequences[own.sequence];
    const i64 d = cache.size, first = own.keys.first, keys = own.keys.end - first;
    const view query = job.q.row(own.sequence) + head * d;
    partial_attention<team_type::width> found;
    for (i64 j = 0; j < keys; ++j) {
      const view key = cache.at(own.key_head, sequence.slot_of(first + j));
      float score = 0;
      for (i64 at = 0; at < d; at += team_type::width)
        score += dot(team.load(query + at, d - at), team.load(key + at, d - at));
      weights[j] = job.capped(score * job.rule.scale);
      found.top = larger(found.top, weights[j]);
    }
    for (i64 j = 0; j < keys; ++j) found.sum += weights[j] = exponential(weights[j] - found.top);
    for (i64 at = 0; at < d; at += team_type::width) {
      found.mixed = {};
      for (i64 j = 0; j < keys; ++j) {
        const view value = cache.at(cache.key_heads + own.key_head, sequence.slot_of(first + j));
        found.mixed = each([w = weights[j]](float so_far, float v) { return so_far + w * v; },
                           found.mixed, team.load(value + at, d - at));
      }
      job.store(team, own, head, at, found);
    }
  }
};

template <>
inline void run_on_cpu<cache_attention_kernel>(device& target, const void* erased) {
  const cache_attention_units units{*static_cast<const cache_attention_kernel*>(erased)};
  run_on_cpu<cache_attention_units>(target, &units);
}

}  // namespace berth::detail
