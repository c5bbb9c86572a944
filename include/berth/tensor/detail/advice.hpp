// Compile-time errors for a wrong device or element type.
//
// Every function on several tensors has a deleted overload, which the compiler picks if no other
// fits:
//
//   template <class... A, class Fix = detail::advice<A...>>
//   void matmul(const A&...) = delete;
//
// So `requires` sees the misuse, and the compiler prints `Fix`, whose name is the advice.
#pragma once

#include <berth/base/device.hpp>
#include <berth/base/element.hpp>
#include <berth/tensor/detail/distributed_advice.hpp>

#include <type_traits>

namespace berth {

template <class T, class D>
class tensor;

/// Never defined: it is there to be read in an error message.
template <class One, class Other>
struct devices_differ_so_call_transfer;

}  // namespace berth

namespace berth::detail {

// Like `devices_differ_so_call_transfer`, for the other mistakes.
template <class One, class Other>
struct element_types_differ_so_call_cast;
template <class... Given>
struct wrong_element_type_so_call_cast;
struct a_temporary_is_not_written_so_call_transfer;

template <class X>
inline constexpr bool is_tensor = false;
template <class T, class D>
inline constexpr bool is_tensor<tensor<T, D>> = true;

template <class... Devices>
struct first_device {
  using type = void;
};
template <class First, class... Rest>
struct first_device<First, Rest...>
    : std::conditional_t<std::is_void_v<First>, first_device<Rest...>, std::type_identity<First>> {
};

template <class T>
struct find_device {
  using type = std::conditional_t<Device<T>, T, void>;
};
template <template <class...> class Template, class... Arguments>
struct find_device<Template<Arguments...>>
    : first_device<typename find_device<Arguments>::type...> {};

/// The first tag among a type's template arguments, at any depth, or void.
template <class T>
using device_of = typename find_device<std::remove_cvref_t<T>>::type;

template <class Expected, class... Devices>
struct first_mismatch {};
template <class Expected, class First, class... Rest>
struct first_mismatch<Expected, First, Rest...>
    : std::conditional_t<std::is_void_v<First> || std::is_same_v<First, Expected>,
                         first_mismatch<Expected, Rest...>,
                         std::type_identity<devices_differ_so_call_transfer<Expected, First>>> {};

template <class... A>
using common_device = typename first_device<device_of<A>...>::type;

template <class... A>
struct misplacement : std::conditional_t<(Distributed<std::remove_cvref_t<A>> || ...),
                                         distributed_mismatch<std::remove_cvref_t<A>...>,
                                         first_mismatch<common_device<A...>, device_of<A>...>> {};

/// Valid only if two arguments are on different devices, or one is distributed. For the deleted
/// overload of a function that takes any mix of element types.
template <class... A>
using device_advice = typename misplacement<A...>::type;

template <class... A>
concept Mixed = requires { typename device_advice<A...>; };

template <class X>
struct find_element {
  using type = void;
};
template <template <class, class> class Template, Element T, Device D>
struct find_element<Template<T, D>> {
  using type = T;
};

/// The element type of a tensor, a weight or a layer, or void.
template <class X>
using element_of = typename find_element<X>::type;

/// Has a `type` if two floating-point types differ.
template <class... T>
struct floating_mismatch {};
template <class First, class Second, class... Rest>
struct floating_mismatch<First, Second, Rest...>
    : std::conditional_t<
          !Floating<First>, floating_mismatch<Second, Rest...>,
          std::conditional_t<
              !Floating<Second> || std::is_same_v<First, Second>, floating_mismatch<First, Rest...>,
              std::type_identity<element_types_differ_so_call_cast<First, Second>>>> {};

/// Appends to `Advice` the types that are not void.
template <class Advice, class... T>
struct with_elements : std::type_identity<Advice> {};
template <class... Given, class First, class... Rest>
struct with_elements<wrong_element_type_so_call_cast<Given...>, First, Rest...>
    : with_elements<
          std::conditional_t<std::is_void_v<First>, wrong_element_type_so_call_cast<Given...>,
                             wrong_element_type_so_call_cast<Given..., First>>,
          Rest...> {};

template <bool Fit, class... A>
constexpr auto find_advice() {
  if constexpr (Mixed<A...>)
    return std::type_identity<device_advice<A...>>{};
  else if constexpr (Fit || requires { typename floating_mismatch<element_of<A>...>::type; })
    return floating_mismatch<element_of<A>...>{};
  else
    return with_elements<wrong_element_type_so_call_cast<>, element_of<A>...>{};
}

/// A class, since an alias of `decltype` would be spelled out in every error.
template <bool Fit, class... A>
struct advice_for : decltype(find_advice<Fit, A...>()) {};

/// Valid if devices differ, if floating-point types differ, or if the element types do not `Fit`.
template <bool Fit, class... A>
using advice_unless = typename advice_for<Fit, A...>::type;

/// Whether the arguments are two or more tensors, optionally followed by a device tag. Such a call
/// needs no conversion, so a matching overload beats the deleted one. If none matches and the
/// devices agree, the element types must be wrong.
template <class... A>
inline constexpr bool only_tensors = false;
template <class First, class Second, class... Rest>
inline constexpr bool only_tensors<First, Second, Rest...> =
    is_tensor<First> &&
    (sizeof...(Rest) == 0 ? is_tensor<Second> || Device<Second> : only_tensors<Second, Rest...>);

/// For the deleted overload of a function whose parameters name `tensor<T, D>`.
template <class... A>
using advice = typename advice_for<!only_tensors<A...>, A...>::type;

/// For a `tensor<T, D>` that is made from a `tensor<U, Other>`.
template <class T, class D, class U, class Other>
using conversion_advice = advice_unless<std::is_same_v<T, U>, tensor<T, D>, tensor<U, Other>>;

/// For a function of one floating-point tensor.
template <class X>
using floating_advice = advice_unless<!is_tensor<X> || Floating<element_of<X>>, X>;

}  // namespace berth::detail
