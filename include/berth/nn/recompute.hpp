// Activation checkpointing: trading time for memory by running a part again in the backward pass.
#pragma once

#include <berth/nn/linear.hpp>

namespace berth {

/// Activation checkpointing. Returns `part(x)` but keeps only `x` for backward, which calls `part`
/// again; it must give the same result then. The tensors that it captures get their gradients too,
/// and `backward` throws if one has been overwritten meanwhile, or a trained one replaced.
template <class Part, Floating T, Device D>
  requires std::invocable<const Part&, const tensor<T, D>&>
auto recompute(Part part, const tensor<T, D>& x) {
  using detail::access;
  using result = std::invoke_result_t<const Part&, const tensor<T, D>&>;
  return access::make<typename result::value_type, typename result::device_type>(recomputed(
      [part = std::move(part)](const detail::variable& input) {
        return access::take(part(access::make<T, D>(input)));
      },
      access::of(x)));
}

template <class Part, class X, class Fix = detail::advice<X, Part>>
void recompute(const Part&, const X&) = delete;

namespace detail {

/// With `kept`, x is not saved, and backward gets its values from that.
BERTH_LAZY variable recomputed(const std::function<variable(const variable&)>& part,
                               const variable& x, const std::function<array()>& kept = {});

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/recompute.inl>
#endif
