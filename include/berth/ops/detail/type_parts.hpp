// Type traits for a type's template arguments, the device tags among them, and its name.
#pragma once

#include <berth/tensor/detail/advice.hpp>

#include <string_view>

namespace berth::detail {

template <class... Types>
struct type_list {};

/// `types` lists the type arguments of `X`, and `with` rebinds them. C++ cannot match type and
/// value parameters in arbitrary order, so the common orders are specialized.
template <class X>
struct template_parts {
  using types = type_list<>;
};
template <template <class...> class Template, class... A>
struct template_parts<Template<A...>> {
  using types = type_list<A...>;
  template <template <class> class Change>
  using with = Template<typename Change<A>::type...>;
};
template <template <class, auto, auto...> class Template, class A, auto V, auto... W>
struct template_parts<Template<A, V, W...>> {
  using types = type_list<A>;
  template <template <class> class Change>
  using with = Template<typename Change<A>::type, V, W...>;
};
template <template <class, class, auto, auto...> class Template, class A, class B, auto V,
          auto... W>
struct template_parts<Template<A, B, V, W...>> {
  using types = type_list<A, B>;
  template <template <class> class Change>
  using with = Template<typename Change<A>::type, typename Change<B>::type, V, W...>;
};
template <template <auto, class, class...> class Template, auto V, class A, class... B>
struct template_parts<Template<V, A, B...>> {
  using types = type_list<A, B...>;
  template <template <class> class Change>
  using with = Template<V, typename Change<A>::type, typename Change<B>::type...>;
};
template <template <auto, auto, class, class...> class Template, auto V, auto W, class A,
          class... B>
struct template_parts<Template<V, W, A, B...>> {
  using types = type_list<A, B...>;
  template <template <class> class Change>
  using with = Template<V, W, typename Change<A>::type, typename Change<B>::type...>;
};
template <template <class, auto, class, class...> class Template, class A, auto V, class B,
          class... C>
struct template_parts<Template<A, V, B, C...>> {
  using types = type_list<A, B, C...>;
  template <template <class> class Change>
  using with =
      Template<typename Change<A>::type, V, typename Change<B>::type, typename Change<C>::type...>;
};

template <class X>
using type_arguments = typename template_parts<std::remove_cv_t<X>>::types;

template <class X, class Arguments = type_arguments<X>>
struct find_named_device : std::conditional<Device<X>, X, void> {};
template <class X, class First, class... Rest>
struct find_named_device<X, type_list<First, Rest...>>
    : first_device<typename find_named_device<First>::type,
                   typename find_named_device<Rest>::type...> {};

/// Like `device_of`, but also for templates that take values, such as `std::array`.
template <class X>
using named_device = typename find_named_device<std::remove_cvref_t<X>>::type;

template <class X>
concept NamesDevice = !std::is_void_v<named_device<X>>;

template <class X, class To, bool = NamesDevice<X> && !std::is_reference_v<X>>
struct rebind {
  using type = X;
};
template <class To>
struct rebinding {
  template <class X>
  using change = rebind<X, To>;
};
template <class X, class To, bool = Device<X>>
struct rebind_parts {
  using type = To;
};
template <class X, class To>
struct rebind_parts<X, To, false> {
  using type = typename template_parts<X>::template with<rebinding<To>::template change>;
};
template <class X, class To>
struct rebind<X, To, true> : rebind_parts<X, To> {};
template <class X, class To>
struct rebind<const X, To, true> : std::add_const<typename rebind_parts<X, To>::type> {};

/// `X` with every tag among its template arguments replaced by `To`.
template <class X, class To>
using rebound = typename rebind<X, To>::type;

/// The name of `X`, as the compiler spells it.
template <class X>
constexpr auto type_name() {
  const std::string_view signature = __PRETTY_FUNCTION__;  // "... X = name]"
  const std::size_t first = signature.find("X = ") + 4;
  return signature.substr(first, signature.size() - 1 - first);
}

/// A class of the standard library.
template <class X>
inline constexpr bool is_standard = type_name<X>().starts_with("std::");

}  // namespace berth::detail
