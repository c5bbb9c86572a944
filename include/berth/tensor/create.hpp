// Ways to make a tensor. Each names its device: there is no default one.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/tensor/tensor.hpp>

#include <span>
#include <vector>

namespace berth {

/// A tensor whose elements are not initialised.
template <Element T, Device D>
tensor<T, D> empty(const shape& extents) {
  return detail::access::make<T, D>(
      detail::allocate(detail::device_for<D>(), dtype_of<T>, extents));
}

/// Every element is `value`.
template <Element T, Device D>
tensor<T, D> full(const shape& extents, detail::literal<T> value) {
  return detail::access::make<T, D>(
      detail::filled(detail::device_for<D>(), dtype_of<T>, extents, value));
}

template <Element T, Device D>
tensor<T, D> zeros(const shape& extents) {
  return full<T, D>(extents, 0);
}

template <Element T, Device D>
tensor<T, D> ones(const shape& extents) {
  return full<T, D>(extents, 1);
}

/// These three have the element type, the device and the shape of `x`.
template <Element T, Device D>
tensor<T, D> full_like(const tensor<T, D>& x, detail::literal<T> value) {
  return full<T, D>(x.shape(), value);
}

template <Element T, Device D>
tensor<T, D> zeros_like(const tensor<T, D>& x) {
  return zeros<T, D>(x.shape());
}

template <Element T, Device D>
tensor<T, D> ones_like(const tensor<T, D>& x) {
  return ones<T, D>(x.shape());
}

/// 0, 1, ..., count - 1.
template <Element T, Device D>
tensor<T, D> arange(std::int64_t count) {
  return detail::access::make<T, D>(counting_array(detail::device_for<D>(), dtype_of<T>, count));
}

/// Normally distributed. The same seed gives the same values, to rounding, on every device.
template <Floating T, Device D>
tensor<T, D> random_normal(const shape& extents, std::uint64_t seed, float mean = 0,
                           float deviation = 1) {
  return detail::access::make<T, D>(random_array(detail::device_for<D>(), dtype_of<T>, extents,
                                                 seed, /*normal=*/true, mean, deviation));
}

/// Uniform between `low` and `high`.
template <Floating T, Device D>
tensor<T, D> random_uniform(const shape& extents, std::uint64_t seed, float low = 0,
                            float high = 1) {
  return detail::access::make<T, D>(random_array(detail::device_for<D>(), dtype_of<T>, extents,
                                                 seed, /*normal=*/false, low, high - low));
}

/// A copy of host values in row-major order, converted to `T`. Does not wait.
template <Element T, Device D, class Value = detail::literal<T>>
tensor<T, D> from_vector(const std::vector<Value>& values, const shape& extents) {
  detail::require(static_cast<std::int64_t>(values.size()) == extents.elements(),
                  "from_vector: ", values.size(), " values do not fill the shape ", extents);
  const auto send = [&](const void* data) {
    return detail::access::make<T, D>(
        detail::upload(detail::device_for<D>(), dtype_of<T>, extents, data));
  };
  if constexpr (std::same_as<T, Value> && !std::same_as<T, bool>) {
    return send(values.data());
  } else {
    const auto converted = std::make_unique<T[]>(values.size());
    std::transform(values.begin(), values.end(), converted.get(),
                   [](Value value) { return detail::convert<T>(value); });
    return send(converted.get());
  }
}

/// The same, with one axis.
template <Element T, Device D, class Value = detail::literal<T>>
tensor<T, D> from_vector(const std::vector<Value>& values) {
  return from_vector<T, D>(values, {values.size()});
}

/// The caller's memory as a tensor, without a copy. Throws if the memory is not on `D`. It must
/// outlive the tensor and its views; on a CPU device, the last of those waits for the queue.
template <Device D, Element T>
tensor<T, D> wrap(T* data, const shape& extents, const shape& strides) {
  return detail::access::make<T, D>(
      borrow("wrap", detail::device_for<D>(), dtype_of<T>, data, extents, strides));
}

/// The same for dense memory in row-major order.
template <Device D, Element T>
tensor<T, D> wrap(T* data, const shape& extents) {
  extents.elements();  // refuses a shape whose strides would overflow
  return wrap<D>(data, extents, detail::dense_strides(extents));
}

namespace detail {

BERTH_LAZY array random_array(device& place, dtype type, const shape& extents, u64 seed,
                              bool normal, float base, float scale, i64 first = 0);

BERTH_LAZY array counting_array(device& place, dtype type, i64 count);

BERTH_LAZY array borrow(const char* operation, device& place, dtype type, void* data,
                        const shape& extents, const shape& strides);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/tensor/detail/create.inl>
#endif
