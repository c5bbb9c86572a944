// What a layer keeps while a model generates: a KV cache, or a state of your own, such as a
// recurrent one.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/detail/block_state.hpp>
#include <berth/ops/transfer.hpp>

namespace berth {

/// All that a generation state will have to hold.
struct cache_plan {
  std::vector<std::int64_t> prompts;  ///< their lengths
  std::int64_t samples = 1;           ///< the sequences that continue each prompt
  std::int64_t steps = 0;             ///< the most tokens that a sequence adds
};

/// A kind of state for `generation_state::advance`. Besides these members, it has two that take the
/// layer's own arguments and return one type:
///
///     prefill(first_prompt, lengths, arguments...)  whole prompts, from that index of the plan on
///     step(arguments...)                            one token for each sequence
template <class Kind>
concept LayerState = std::constructible_from<Kind, const cache_plan&> &&
                     requires(Kind state, const std::vector<std::int64_t>& sequences) {
                       state.keep(sequences);
                       { std::as_const(state).bytes() } -> std::convertible_to<std::size_t>;
                     };

/// One layer's state on `D`, of the kind that its first use gives it. Copies share the state.
///
/// The first passes are prefills: they give the plan's prompts in order, any number of whole ones
/// at a time. Each later pass is a step, with one token for every sequence: the samples of the
/// first prompt, then those of the second, and so on. No pass may record a graph: use `decoding`.
template <class D>
class generation_state {
 public:
  using device_type = D;

  /// Without a value, as in training.
  generation_state() = default;

  explicit generation_state(const cache_plan& plan)
      : erased_(make_block_state(detail::device_for<D>(), plan)) {}

  template <class Other, class Fix = detail::device_advice<D, Other>>
  generation_state(const Other&) = delete;

  template <class Other, class Fix = detail::device_advice<D, Other>>
  void operator=(const Other&) = delete;

  bool has_value() const { return erased_ != nullptr; }

  /// Returns the result of `Kind`'s prefill or step, for a pass over sequences of these `lengths`.
  /// Throws for a pass that the plan does not have.
  template <LayerState Kind, class... Arguments>
  auto advance(const std::vector<std::int64_t>& lengths, const Arguments&... arguments) const {
    using held = detail::layer_state_of<Kind>;
    std::optional<decltype(std::declval<Kind&>().step(arguments...))> result;
    checked().advance(
        lengths,
        [](const cache_plan& plan) -> std::shared_ptr<detail::layer_state> {
          return std::make_shared<held>(plan);
        },
        [&](detail::layer_state& layer, std::optional<std::int64_t> first_prompt) {
          Kind& own = layer.as<held>().own;
          result.emplace(first_prompt ? own.prefill(*first_prompt, lengths, arguments...)
                                      : own.step(arguments...));
        });
    return *std::move(result);
  }

  /// The state of a further layer in the same block. `keep` and `bytes` cover all parts.
  generation_state part(std::size_t index) const {
    generation_state other;
    if (has_value()) other.erased_ = erased_->part(index);
    return other;
  }

  std::size_t bytes() const { return has_value() ? erased_->bytes() : 0; }

  /// Later steps have a token only for these sequences, given by their rows in the step before.
  void keep(const std::vector<std::int64_t>& sequences) const { checked().keep(sequences); }

 private:
  friend struct detail::access;
  template <class>
  friend struct detail::transfer_rule;

  detail::block_state* erased() const { return erased_.get(); }

  detail::block_state& checked() const {
    detail::require(has_value(), "generation_state: it has no value; make one from a cache_plan");
    return *erased_;
  }

  std::shared_ptr<detail::block_state> erased_;
};

/// The KV cache is the kind of state that attention keeps. It takes the memory for the whole plan
/// at its first use, stores a prompt once for all its samples, and keeps only a layer's sliding
/// window. `transfer` makes another.
template <class D>
using key_value_cache = generation_state<D>;

/// Causal attention over what the KV cache holds and these tokens, which it then holds too. `q`,
/// `k` and `v` are [tokens, heads, d], in sequences of `options.lengths`. With a cache that has no
/// value, this is ordinary causal attention, so one block serves training and generation.
template <Floating T, Device D>
tensor<T, D> cached_attention(const tensor<T, D>& q, const tensor<T, D>& k, const tensor<T, D>& v,
                              const key_value_cache<D>& cache,
                              const attention_options& options = {}) {
  using detail::access;
  return access::make<T, D>(attend_causally("cached_attention", access::of(q), access::of(k),
                                            access::of(v), options, access::of(cache)));
}

/// The same with the log-sum-exp, as `attention_with_lse` has it.
template <Floating T, Device D>
attention_result<T, D> cached_attention_with_lse(const tensor<T, D>& q, const tensor<T, D>& k,
                                                 const tensor<T, D>& v,
                                                 const key_value_cache<D>& cache,
                                                 const attention_options& options = {}) {
  using detail::access;
  detail::variable lse;
  const auto out = attend_causally("cached_attention", access::of(q), access::of(k), access::of(v),
                                   options, access::of(cache), &lse);
  return {access::make<T, D>(out), access::make<float, D>(lse)};
}

template <class Q, class K, class V, class Cache, class Fix = detail::advice<Q, K, V, Cache>>
void cached_attention(const Q&, const K&, const V&, const Cache&,
                      const attention_options& = {}) = delete;
template <class Q, class K, class V, class Cache, class Fix = detail::advice<Q, K, V, Cache>>
void cached_attention_with_lse(const Q&, const K&, const V&, const Cache&,
                               const attention_options& = {}) = delete;

namespace detail {

template <class D>
struct transfer_rule<generation_state<D>> {
  template <Device To>
  static generation_state<To> apply(const generation_state<D>& state) {
    generation_state<To> moved;
    const bool shares = std::is_same_v<D, To> && moving_leaves::current() == nullptr;
    moved.erased_ =
        shares || !state.has_value() ? state.erased_ : state.erased_->copied_to(device_for<To>());
    return moved;
  }
};

BERTH_LAZY std::shared_ptr<block_state> make_block_state(device& place, const cache_plan& plan);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/cache.inl>
#endif
