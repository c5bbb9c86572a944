// The tensor, whose type holds its element and its device.
#pragma once

#include <berth/tensor/binding.hpp>
#include <berth/tensor/detail/access.hpp>
#include <berth/tensor/detail/advice.hpp>

#include <vector>

namespace berth {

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

  tensor(const tensor&) = default;
  tensor(tensor&&) = default;

  /// Rebinds this handle. No element is written.
  tensor& operator=(const tensor&) & = default;
  tensor& operator=(tensor&&) & = default;

  template <class U, class Other, class Fix = detail::conversion_advice<T, D, U, Other>>
  tensor(const tensor<U, Other>&) = delete;

  template <class U, class Other, class Fix = detail::conversion_advice<T, D, U, Other>>
  void operator=(const tensor<U, Other>&) & = delete;

  /// `slice(x, ...) = y` and `w.grad() = y` would leave `x` and `w` as they are.
  template <class U, class Other, class Fix = detail::a_temporary_is_not_written_so_call_transfer>
  void operator=(const tensor<U, Other>&) && = delete;

  bool has_value() const { return static_cast<bool>(data_); }
  const berth::shape& shape() const { return array().extents; }
  const berth::shape& strides() const { return array().strides; }  ///< in elements
  int rank() const { return shape().rank(); }
  std::int64_t size() const { return shape().elements(); }
  bool is_contiguous() const { return array().dense(); }

  /// `select(*this, 0, index)`, for an integer or a tensor of them. It needs ops/index.hpp.
  template <class I>
  auto operator[](const I& index) const -> decltype(select(*this, 0, index)) {
    return select(*this, 0, index);
  }

  /// The first element, for work queued on `D` from now on. Does not wait. A raw pointer has no
  /// device in its type, so nothing checks where it is used: `enqueue<D>(work, x)` does.
  const T* data() const { return static_cast<const T*>(used().read_unchecked().data); }
  T* mutable_data() const { return static_cast<T*>(used().write_unchecked().data); }

  bool requires_grad() const { return data_.origin != nullptr; }

  /// What `backward` has accumulated for this leaf, or zeros. What is written to it is the
  /// leaf's gradient. Throws for any other tensor.
  tensor<float, D> grad() const {
    return detail::access::make<float, D>(writable_gradient(detail::access::of(*this)));
  }

  /// Frees the accumulated gradient.
  void zero_grad() const { forget_gradient(detail::access::raw(*this)); }

 private:
  friend struct detail::access;

  // The passkey is deduced, so that a caller cannot pass `{}` for it.
  template <std::same_as<detail::access> Key, class Erased>
  tensor(Key /*key*/, Erased&& data) noexcept : data_(std::forward<Erased>(data)) {}

  const detail::array& array() const { return detail::access::of(*this).value; }

  const detail::array& used() const {
    detail::tensor_use_hook::notify(data_.origin);
    return array();
  }

  detail::variable data_;
};

/// Any `tensor<T, D>`, const or by reference too.
template <class X>
concept Tensor = detail::is_tensor<std::remove_cvref_t<X>>;

namespace detail {

BERTH_LAZY array gradient_of(const variable& x);

/// Like `gradient_of`, but the leaf keeps the zeros, which become its gradient if they are written.
BERTH_LAZY array writable_gradient(const variable& x);

BERTH_LAZY void forget_gradient(const variable& x);

/// Returns `result`, with an autograd node if any input needs a gradient.
BERTH_LAZY variable record(const char* name, array result,
                           std::vector<std::shared_ptr<node>> inputs, backward_function backward);

BERTH_LAZY variable make_leaf(const array& value);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/tensor/detail/tensor.inl>
#endif
