// A frozen matrix in 4 or 8 bits, with all of its parts on one device.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/quant/data.hpp>
#include <berth/quant/detail/matrix.hpp>

namespace berth {

/// An [out, in] matrix on `D`, in a format chosen at run time. It never changes, and copies share
/// it.
template <class D>
class quantized {
  static_assert(Device<D>, "a quantized weight is on cpu<N> or gpu<N>, with N from 0 to 63");

 public:
  using device_type = D;

  /// Without a value, to be assigned to.
  quantized() = default;

  template <class Other, class Fix = detail::advice<D, Other>>
  quantized(const quantized<Other>&) = delete;

  template <class Other, class Fix = detail::advice<D, Other>>
  void operator=(const quantized<Other>&) = delete;

  bool has_value() const { return data_ != nullptr; }
  const berth::shape& shape() const { return erased()->extents; }
  quant_format format() const { return erased()->format; }
  std::size_t bytes() const { return erased()->stored_bytes(); }  ///< with its scales and tables

 private:
  friend struct detail::access;

  explicit quantized(detail::shared_quantized data) : data_(std::move(data)) {
    if (data_) detail::require_device(data_->codes, &detail::expected_device<D>);
  }

  const detail::shared_quantized& erased() const {
    detail::require(
        has_value(),
        "quantized: this weight has no value; it is default-constructed or was moved from");
    return data_;
  }

  detail::shared_quantized data_;
};

/// Quantizes an [out, in] matrix on its own device. NF4 and FP4 have a scale for each 64 values,
/// and int8 and FP8 for each row. Values that share a scale with an infinity or a NaN are not
/// finite. With `nf4_double` all values share the scales' mean, and the call waits for it.
template <Floating T, Device D>
quantized<D> quantize(const tensor<T, D>& x, quant_format format) {
  return detail::access::typed<quantized<D>>(quantize_array(detail::access::of(x).value, format));
}

/// The values that the tool which wrote `q` would give, converted to `T`.
template <Floating T, Device D>
tensor<T, D> dequantize(const quantized<D>& q) {
  return detail::access::make<T, D>(detail::dequantized(*detail::access::of(q), dtype_of<T>));
}

/// [..., in] times the transpose of `q`. The matrix is dequantized for the GEMM, and again for
/// the gradient of `x`; it is not kept in between.
template <Floating T, Device D>
tensor<T, D> matmul_transposed(const tensor<T, D>& x, const quantized<D>& q) {
  return detail::access::make<T, D>(quantized_matmul(detail::access::of(x), detail::access::of(q)));
}

template <class D>
struct detail::transfer_rule<quantized<D>> {
  template <Device To>
  static quantized<To> apply(const quantized<D>& q) {
    if (!q.has_value()) return {};
    return access::typed<quantized<To>>(moved_to(device_for<To>(), access::of(q)));
  }
};

namespace detail {

BERTH_LAZY shared_quantized quantize_array(const array& x, quant_format format);
BERTH_LAZY variable quantized_matmul(const variable& x, const shared_quantized& q);

/// A weight with its types erased. It is either `plain` or `packed`.
struct weight_data {
  variable plain;
  shared_quantized packed;

  shape extents() const { return packed ? packed->extents : plain.value.extents; }
  device& place() const { return packed ? packed->place() : plain.value.place(); }

  /// The plain array itself if it has that type, otherwise a new one.
  array values(dtype type) const {
    return packed ? dequantized(*packed, type) : as_type(plain.value, type);
  }
};

/// Stacks matrices into a frozen [count, out, in]. Calls `matrix_at` once for each, in order.
BERTH_LAZY weight_data stacked_weights(i64 count, const std::function<weight_data(i64)>& matrix_at,
                                       const std::function<std::string(i64)>& name_of);

[[gnu::noinline]] inline variable weight_matmul(const variable& x, const weight_data& w) {
  return w.packed ? quantized_matmul(x, w.packed)
                  : matmul_variables("matmul_transposed", x, w.plain, /*flipped=*/true);
}

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/quant/detail/quantized.inl>
#endif
