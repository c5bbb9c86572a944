// A layer's matrix, which is plain or quantized as the checkpoint has it.
#pragma once

#include <berth/quant/quantized.hpp>

namespace berth {

/// An [out, in] matrix on `D` for inputs of `T`: a tensor, perhaps trainable, or a quantized
/// weight.
template <class T, class D>
class weight {
  static_assert(Floating<T>, "a weight computes in float, bf16 or f16");

 public:
  using value_type = T;
  using device_type = D;

  /// Without a value, to be assigned to.
  weight() = default;
  weight(tensor<T, D> values) : plain_(std::move(values)) {}
  weight(quantized<D> values) : packed_(std::move(values)) {}

  template <class Other, class Fix = detail::advice<D, Other>>
  weight(const Other&) = delete;

  template <class U, class Fix = detail::conversion_advice<T, D, U, D>>
  weight(const tensor<U, D>&) = delete;

  template <class Other, class Fix = detail::advice<D, Other>>
  void operator=(const Other&) = delete;

  bool has_value() const { return is_quantized() || plain_.has_value(); }
  bool is_quantized() const { return packed_.has_value(); }
  const berth::shape& shape() const { return is_quantized() ? packed_.shape() : plain_.shape(); }
  std::size_t bytes() const {
    return is_quantized() ? packed_.bytes() : sizeof(T) * static_cast<std::size_t>(plain_.size());
  }

  /// Throws if the weight is quantized.
  const tensor<T, D>& plain() const {
    require_plain();
    return plain_;
  }
  tensor<T, D>& plain() {
    require_plain();
    return plain_;
  }

  /// Throws unless the weight is quantized.
  const quantized<D>& packed() const {
    detail::require(is_quantized(), "weight: this weight is not quantized; use plain()");
    return packed_;
  }

 private:
  friend struct detail::access;

  explicit weight(detail::weight_data data)
      : plain_(detail::access::make<T, D>(std::move(data.plain))),
        packed_(detail::access::typed<quantized<D>>(std::move(data.packed))) {}

  detail::weight_data erased() const {
    if (is_quantized()) return {{}, detail::access::of(packed_)};
    return {detail::access::of(plain_), nullptr};
  }

  void require_plain() const {
    detail::require(!is_quantized(),
                    "weight: this weight is quantized, so it has no plain tensor "
                    "and cannot be trained; dequantize it, or train an adapter");
  }

  tensor<T, D> plain_;
  quantized<D> packed_;
};

/// [..., in] times the transpose of `w`.
template <Floating T, Device D>
tensor<T, D> matmul_transposed(const tensor<T, D>& x, const weight<T, D>& w) {
  return detail::access::make<T, D>(
      detail::weight_matmul(detail::access::of(x), detail::access::of(w)));
}

/// The frozen [matrices, out, in] that `experts` take. All are plain, all have 4 bits, or all 8,
/// and affine formats mix with no other. Plain ones are copied, and quantized ones shared.
template <Floating T, Device D>
weight<T, D> stack_weights(const std::vector<weight<T, D>>& matrices) {
  using namespace detail;
  return access::typed<weight<T, D>>(stacked_weights(
      std::ssize(matrices),
      [&](i64 i) { return access::of(matrices[static_cast<std::size_t>(i)]); },
      [](i64 i) { return text("matrix ", i); }));
}

template <class T, class D>
struct detail::transfer_rule<weight<T, D>> {
  template <Device To>
  static weight<T, To> apply(const weight<T, D>& w) {
    if (w.is_quantized()) return transfer<To>(w.packed());
    return transfer<To>(w.plain());
  }
};

namespace detail {

/// A `weight` or a `quantized` that takes hidden states of `T` on `D`.
template <class Head, class T, class D>
concept HeadFor = std::same_as<Head, weight<T, D>> || std::same_as<Head, quantized<D>>;

}  // namespace detail
}  // namespace berth
