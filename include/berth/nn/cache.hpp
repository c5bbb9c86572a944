// The keys and values that attention keeps while a model generates.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/detail/attention_cache.hpp>
#include <berth/ops/transfer.hpp>

namespace berth {

/// All that a cache will have to hold.
struct cache_plan {
  std::vector<std::int64_t> prompts;  ///< their lengths
  std::int64_t samples = 1;           ///< the sequences that continue each prompt
  std::int64_t steps = 0;             ///< the most tokens that a sequence adds
};

/// One attention layer's keys and values on `D`. Copies share them, and `transfer` makes another.
///
/// The first call of attention takes the memory for the whole plan. A prompt is stored once for all
/// its samples, and a layer with a window keeps only that.
template <class D>
class key_value_cache {
 public:
  using device_type = D;

  /// Without a value: attention then keeps nothing.
  key_value_cache() = default;

  explicit key_value_cache(const cache_plan& plan)
      : erased_(detail::make_cache(detail::device_for<D>(), plan)) {}

  template <class Other, class Fix = detail::device_advice<D, Other>>
  key_value_cache(const Other&) = delete;

  template <class Other, class Fix = detail::device_advice<D, Other>>
  void operator=(const Other&) = delete;

  bool has_value() const { return erased_ != nullptr; }

  std::size_t bytes() const { return has_value() ? erased_->bytes() : 0; }

  /// Later steps have a token only for these sequences, given by their rows in the step before.
  void keep(const std::vector<std::int64_t>& sequences) const {
    detail::require(has_value(), "key_value_cache: it has no value; make one from a cache_plan");
    erased_->keep(sequences);
  }

 private:
  friend struct detail::access;
  template <class>
  friend struct detail::transfer_rule;

  detail::attention_cache* erased() const { return erased_.get(); }

  std::shared_ptr<detail::attention_cache> erased_;
};

template <class D>
struct detail::transfer_rule<key_value_cache<D>> {
  template <Device To>
  static key_value_cache<To> apply(const key_value_cache<D>& cache) {
    key_value_cache<To> moved;
    const bool shares = std::is_same_v<D, To> && moving_leaves::current() == nullptr;
    moved.erased_ =
        shares || !cache.has_value() ? cache.erased_ : cache.erased_->copied_to(device_for<To>());
    return moved;
  }
};

/// Causal attention over what the cache holds and these tokens, which it then holds too. `q`, `k`
/// and `v` are [tokens, heads, d], in rows of `options.lengths`. The first calls give the plan's
/// prompts in their order, any number of whole ones at a time. Each later call gives one token for
/// every sequence: the samples of the first prompt, then those of the second, and so on.
///
/// With a cache that has no value, this is ordinary causal attention, so one block serves training
/// and generation. With one that has, no gradient is recorded: call it under `decoding`.
template <Floating T, Device D>
tensor<T, D> cached_attention(const tensor<T, D>& q, const tensor<T, D>& k, const tensor<T, D>& v,
                              const key_value_cache<D>& cache,
                              const attention_options& options = {}) {
  using detail::access;
  return access::make<T, D>(detail::attend_with_cache(access::of(q), access::of(k), access::of(v),
                                                      access::of(cache), options));
}

template <class Q, class K, class V, class Cache, class Fix = detail::advice<Q, K, V, Cache>>
void cached_attention(const Q&, const K&, const V&, const Cache&,
                      const attention_options& = {}) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/cache.inl>
#endif
