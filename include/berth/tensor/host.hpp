// Reading a tensor on the host. Each function synchronizes, and throws any asynchronous error.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/tensor/tensor.hpp>

#include <ostream>
#include <vector>

namespace berth {

/// The elements in row-major order.
template <Element T, Device D>
std::vector<T> to_vector(const tensor<T, D>& x) {
  std::vector<std::conditional_t<std::same_as<T, bool>, std::uint8_t, T>> values(
      static_cast<std::size_t>(x.size()));
  detail::download(values.data(), detail::access::of(x).value);
  if constexpr (std::same_as<T, bool>)
    return {values.begin(), values.end()};
  else
    return values;
}

/// The only element. Throws if there is not exactly one.
template <Element T, Device D>
T to_scalar(const tensor<T, D>& x) {
  T value{};
  download_scalar(&value, detail::access::of(x).value);
  return value;
}

/// Prints the type, shape and device, then the elements with the stream's precision. Long axes are
/// abridged.
template <Element T, Device D>
std::ostream& operator<<(std::ostream& out, const tensor<T, D>& x) {
  return out << printed(detail::access::raw(x).value, out);
}

namespace detail {

BERTH_LAZY void download_scalar(void* to, const array& x);

/// The type, shape, device and elements of `x`, with the precision and notation of `format`.
BERTH_LAZY std::string printed(const array& x, const std::ios_base& format);

/// Only the elements, of the concatenation of `parts` along the axis `cut`.
BERTH_LAZY std::string printed_elements(const std::vector<array>& parts, int cut,
                                        const std::ios_base& format);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/tensor/detail/host.inl>
#endif
