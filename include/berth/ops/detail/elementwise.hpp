// What the element-wise operations share: operands and result types.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/tensor/tensor.hpp>

namespace berth::detail {

template <class X>
concept Number = std::is_arithmetic_v<X> || Floating<X>;

/// Tensors on one device and host numbers, with at least one tensor.
template <class... A>
concept Operands = (... && (Tensor<A> || Number<A>)) && (... || Tensor<A>) && !Mixed<A...>;

/// Floating point beats integers and the wider beats the narrower; bf16 with f16 gives float.
template <class T, class U>
using promoted = std::conditional_t<
    std::same_as<T, U>, T,
    std::conditional_t<Floating<T>, std::conditional_t<Floating<U>, float, T>,
                       std::conditional_t<Floating<U>, U,
                                          std::conditional_t<(sizeof(T) == 8 || sizeof(U) == 8),
                                                             i64, std::int32_t>>>>;

template <class A, class B>
auto find_result() {
  if constexpr (Tensor<A> && Tensor<B>) {
    return promoted<typename A::value_type, typename B::value_type>{};
  } else if constexpr (Tensor<B>) {
    return find_result<B, A>();
  } else if constexpr (!Tensor<A>) {
    return std::conditional_t<std::is_integral_v<A> && std::is_integral_v<B>, i64, float>{};
  } else if constexpr (Floating<typename A::value_type>) {
    return typename A::value_type{};  // a host number does not widen a tensor
  } else if constexpr (std::is_integral_v<B>) {
    return std::conditional_t<std::same_as<typename A::value_type, bool>, i64,
                              typename A::value_type>{};
  } else {
    return float{};
  }
}

template <class A, class B>
using result_of = decltype(find_result<A, B>());

/// Refers to a tensor or holds a host number, as an argument of a differentiable operation.
struct term {
  term() = default;
  term(const variable& x) : data(&x) {}
  template <class T, class D>
  term(const tensor<T, D>& x) : data(&access::of(x)) {}
  template <Number N>
  term(N value) : number(static_cast<std::conditional_t<Floating<N>, float, N>>(value)) {}

  operand get() const { return data != nullptr ? operand(data->value) : number; }
  std::shared_ptr<node> origin() const { return data != nullptr ? data->origin : nullptr; }
  bool tracked() const { return data != nullptr && data->tracked(); }

  const variable* data = nullptr;
  operand number;
};

/// Applies `which` to broadcast operands, and records it for autograd. At least one is a tensor.
BERTH_LAZY variable elementwise(const char* name, formula which, dtype type, const term& a,
                                const term& b = {}, const term& c = {});

/// The typed entry: the result holds `T`, on the operands' device.
template <class T, class... A>
tensor<T, common_device<A...>> apply_formula(const char* name, formula which,
                                             const A&... operands) {
  return access::make<T, common_device<A...>>(elementwise(name, which, dtype_of<T>, operands...));
}

/// Whether compound assignment updates `x` in place, given the shape of its new value.
BERTH_LAZY bool updates_in_place(const variable& x, const shape& extents);

template <class T, class D, class Value>
tensor<T, D>& updated(tensor<T, D>& x, Value value) {
  if (!updates_in_place(access::of(x), value.shape())) return x = std::move(value);
  assign(access::of(x).value, access::of(value).value);
  return x;
}

// The distributed operands that parallel/ has operators for, which the deleted overloads exclude.

template <class A, class B>
concept OnOneList = std::same_as<list_of<A>, list_of<B>>;

template <class X>
concept Whole = is_sharded<X> || is_replicated<X>;

/// Two sharded tensors, two replicated ones, or either and a number.
template <class A, class B>
concept Alike = (Whole<A> && Number<B>) || (Number<A> && Whole<B>) ||
                (Whole<A> && Whole<B> && is_sharded<A> == is_sharded<B> && OnOneList<A, B>);

template <class A, class B>
concept DistributedTerms = Alike<A, B> || (is_partial<A> && is_partial<B> && OnOneList<A, B>);

template <class A, class B>
concept DistributedQuotient =
    Alike<A, B> || (is_partial<A> && (Number<B> || (is_replicated<B> && OnOneList<A, B>)));

template <class A, class B>
concept DistributedFactors = DistributedQuotient<A, B> || DistributedQuotient<B, A>;

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/elementwise.inl>
#endif
