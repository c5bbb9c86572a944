// How `enqueue` turns tensors into pointers for the caller's kernels.
#pragma once

#include <berth/tensor/tensor.hpp>

namespace berth::detail {

template <class T, class D>
struct written {
  tensor<T, D> target;
};

template <class X, class D>
inline constexpr bool is_kernel_argument = false;
template <class T, class D>
inline constexpr bool is_kernel_argument<tensor<T, D>, D> = true;
template <class T, class D>
inline constexpr bool is_kernel_argument<written<T, D>, D> = true;

template <class X, class D>
concept KernelArgument = is_kernel_argument<X, D>;

template <class T, class D>
void require_contiguous(const tensor<T, D>& x) {
  require(x.is_contiguous(), "enqueue: a tensor of shape ", x.shape(), " has the strides ",
          x.strides(), ", which a pointer does not carry; pass contiguous(x)");
}

template <class T, class D>
const T* kernel_pointer(const tensor<T, D>& x) {
  require_contiguous(x);
  return x.data();
}

template <class T, class D>
T* kernel_pointer(const written<T, D>& x) {
  require_contiguous(x.target);
  return x.target.mutable_data();
}

}  // namespace berth::detail
