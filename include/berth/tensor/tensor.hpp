// The tensor, whose type holds its element and its device.
#pragma once

#include <berth/tensor/binding.hpp>
#include <berth/tensor/graph.hpp>
#include <berth/tensor/misuse.hpp>

namespace berth {

template <class T, class D>
class tensor;

namespace detail {

/// The way between typed and erased tensors.
struct access {
  /// Throws for a tensor that is default-constructed or moved from.
  template <class T, class D>
  static const variable& of(const tensor<T, D>& x) {
    return checked(x.data_);
  }

  template <class T, class D>
  static variable take(tensor<T, D>&& x) {
    checked(x.data_);
    return std::move(x.data_);
  }

  /// May be empty.
  template <class T, class D>
  static const variable& raw(const tensor<T, D>& x) {
    return x.data_;
  }
  template <class T, class D>
  static variable& raw(tensor<T, D>& x) {
    return x.data_;
  }

  /// The caller vouches for the element type and the device.
  template <class T, class D>
  static tensor<T, D> make(variable data) {
    tensor<T, D> out;
    out.data_ = std::move(data);
    return out;
  }

  /// The same two ways for weights, which have a private `erased()` and a constructor from that.
  template <class Typed>
  static auto of(const Typed& x) -> decltype(x.erased()) {
    return x.erased();
  }
  template <class Typed, class Erased>
  static Typed typed(Erased data) {
    return Typed(std::move(data));
  }

  static const variable& checked(const variable& x) {
    if (!x) fail("tensor: this tensor has no value; it is default-constructed or was moved from");
    return x;  // NOLINT(bugprone-return-const-ref-from-parameter): x is a tensor's member
  }
};

[[gnu::noinline]] inline array gradient_of(const variable& x) {
  require(x.origin != nullptr,
          "grad: this tensor has no gradient; make it with trainable(...) first");
  require(x.origin->leaf, "grad: only a leaf keeps its gradient, and this tensor comes from '",
          x.origin->name, "'; pass until(x) to backward, or use trainable(x)");
  return x.origin->gradient ? x.origin->gradient
                            : filled(x.value.place(), dtype::f32, x.value.extents, 0.0F);
}

}  // namespace detail

/// An array of `T` on the device `D`. Copies share their elements. Operations on it are queued on
/// `D`, and return at once.
template <class T, class D>
class tensor {
  static_assert(Element<T>,
                "a tensor holds float, bf16, f16, int64_t, int32_t, int8_t, uint8_t or bool");
  static_assert(Device<D>, "a tensor is on cpu<N> or gpu<N>, with N from 0 to 63");

 public:
  using value_type = T;
  using device_type = D;

  /// A tensor without a value, to be assigned to.
  tensor() = default;

  template <class U, class Other, class Fix = detail::advice<D, Other>>
  tensor(const tensor<U, Other>&) = delete;

  template <class U, class Other, class Fix = detail::advice<D, Other>>
  void operator=(const tensor<U, Other>&) = delete;

  bool has_value() const { return static_cast<bool>(data_); }
  const berth::shape& shape() const { return array().extents; }
  const berth::shape& strides() const { return array().strides; }  ///< in elements
  int rank() const { return shape().rank(); }
  std::int64_t size() const { return shape().elements(); }
  bool is_contiguous() const { return array().dense(); }

  /// The first element, for work queued on `D` from now on: see `enqueue`. Does not wait.
  const T* data() const { return static_cast<const T*>(array().read().data); }
  T* mutable_data() const { return static_cast<T*>(array().write().data); }

  bool requires_grad() const { return data_.origin != nullptr; }

  /// What `backward` has accumulated for this leaf, or zeros. Throws for any other tensor.
  tensor<float, D> grad() const {
    return detail::access::make<float, D>(detail::gradient_of(detail::access::of(*this)));
  }

  /// Forgets the accumulated gradient.
  void zero_grad() const {
    if (data_.origin) data_.origin->gradient = {};
  }

 private:
  friend struct detail::access;

  const detail::array& array() const { return detail::access::of(*this).value; }

  detail::variable data_;
};

namespace detail {

template <class X>
inline constexpr bool is_tensor = false;
template <class T, class D>
inline constexpr bool is_tensor<tensor<T, D>> = true;

}  // namespace detail

template <class X>
concept Tensor = detail::is_tensor<std::remove_cvref_t<X>>;

}  // namespace berth
