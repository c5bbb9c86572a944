// Convolutions over one or two axes, with PyTorch's layout and options.
#pragma once

#include <berth/nn/detail/layer_data.hpp>
#include <berth/ops/transfer.hpp>

namespace berth {

/// One number for all spatial axes, or one each for the height and the width.
struct conv_sizes {
  conv_sizes(std::int64_t both) : height(both), width(both) {}
  conv_sizes(std::int64_t rows, std::int64_t columns) : height(rows), width(columns) {}

  std::int64_t height, width;
};

struct conv_options {
  conv_sizes stride = 1;
  conv_sizes padding = 0;  ///< zeros at both ends
  conv_sizes dilation = 1;
  std::int64_t groups = 1;
};

/// The cross-correlation of `x` [batch, in, length] with `weight` [out, in / groups, taps], plus
/// `bias` [out] if that has a value. The batch axis may be left out.
template <Floating T, Device D>
tensor<T, D> conv1d(const tensor<T, D>& x, const tensor<T, D>& weight,
                    const std::type_identity_t<tensor<T, D>>& bias = {},
                    const conv_options& options = {}) {
  using detail::access;
  return access::make<T, D>(
      conv_variable(1, access::of(x), access::of(weight), access::raw(bias), options));
}

/// The same for `x` [batch, in, height, width] and `weight` [out, in / groups, height, width].
template <Floating T, Device D>
tensor<T, D> conv2d(const tensor<T, D>& x, const tensor<T, D>& weight,
                    const std::type_identity_t<tensor<T, D>>& bias = {},
                    const conv_options& options = {}) {
  using detail::access;
  return access::make<T, D>(
      conv_variable(2, access::of(x), access::of(weight), access::raw(bias), options));
}

template <class X, class W, class B = W,
          class Fix = detail::advice_unless<Floating<detail::element_of<X>>, X, W, B>>
void conv1d(const X&, const W&, const B& = {}, const conv_options& = {}) = delete;
template <class X, class W, class B = W,
          class Fix = detail::advice_unless<Floating<detail::element_of<X>>, X, W, B>>
void conv2d(const X&, const W&, const B& = {}, const conv_options& = {}) = delete;

/// `conv1d` or `conv2d` as a layer, by the rank of its weight.
template <class T, class D>
struct convolution {
  tensor<T, D> weight;
  tensor<T, D> bias;  ///< or without a value
  conv_options options{};

  struct hana_accessors_impl {
    static constexpr auto apply() {
      return boost::hana::make_tuple(BERTH_LISTED_MEMBER(convolution, weight),
                                     BERTH_LISTED_MEMBER(convolution, bias),
                                     BERTH_LISTED_MEMBER(convolution, options));
    }
  };

  tensor<T, D> operator()(const tensor<T, D>& x) const {
    return weight.rank() == 4 ? conv2d(x, weight, bias, options) : conv1d(x, weight, bias, options);
  }

  template <class X, class Fix = detail::advice<X, convolution>>
  void operator()(const X&) const = delete;
};

namespace detail {

BERTH_LAZY variable conv_variable(int spatial_axes, const variable& x, const variable& weight,
                                  const variable& bias, conv_options options);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/conv.inl>
#endif
