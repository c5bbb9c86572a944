// How mixing devices fails to compile.
//
// Every function on several tensors has a deleted twin that matches only when devices differ:
//
//   template <class... A, class Fix = detail::advice<A...>>
//   void matmul(const A&...) = delete;
//
// So `requires` sees the misuse, and the compiler prints `Fix`, whose name is the advice.
#pragma once

#include <berth/base/device.hpp>

#include <type_traits>

namespace berth {

/// Never defined: it is there to be read in an error message.
template <class One, class Other>
struct devices_differ_so_call_transfer;

namespace detail {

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

/// Exists only if two of the types are on different devices.
template <class... A>
using advice = typename first_mismatch<common_device<A...>, device_of<A>...>::type;

template <class... A>
concept Mixed = requires { typename advice<A...>; };

}  // namespace detail
}  // namespace berth
