// A plain or quantized weight as the fused loss's head. The functions are defined in loss.inl.
#pragma once

#include <berth/loss/detail/erased.hpp>
#include <berth/quant/weight.hpp>

namespace berth::detail {

/// A `weight` or a `quantized` that takes hidden states of `T` on `D`.
template <class Head, class T, class D>
concept HeadFor = std::same_as<Head, weight<T, D>> || std::same_as<Head, quantized<D>>;

head_source head_from(const shared_quantized& q, dtype type);

head_source head_from(const weight_data& w, dtype type);

}  // namespace berth::detail
