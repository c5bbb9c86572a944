// Concepts for the types that berth traverses: Hana structs, containers, tuples and pointers.
#pragma once

#include <berth/ops/detail/aggregate.hpp>
#include <berth/tensor/tensor.hpp>

#include <boost/hana/accessors.hpp>
#include <boost/hana/concept/struct.hpp>
#include <boost/hana/define_struct.hpp>
#include <boost/hana/first.hpp>
#include <boost/hana/second.hpp>
#include <boost/hana/string.hpp>
#include <boost/hana/tuple.hpp>
#include <boost/hana/unpack.hpp>

#include <memory>
#include <optional>
#include <tuple>
#include <variant>

namespace berth {
class parameter;
}  // namespace berth

namespace berth::detail {

/// Customization point of `transfer`. Each device-resident type specializes it, with `template
/// <Device To> static auto apply(const X&)`.
template <class X>
struct transfer_rule {
  using absent = void;
};

/// A tensor, or a weight that may be quantized.
template <class X>
concept Resident = Tensor<X> || !requires { typename transfer_rule<X>::absent; };

template <class X>
concept Complete = requires { sizeof(X); };

template <class X>
concept ListsParameters = requires(const X& x) {
  { *x.parameters().begin() } -> std::convertible_to<const parameter&>;
};

template <class X>
concept HanaStruct = std::is_class_v<X> && boost::hana::Struct<X>::value;

template <class X>
concept HanaTuple = std::is_same_v<boost::hana::tag_of_t<X>, boost::hana::tuple_tag>;

/// `std::tuple`, `std::pair` or `std::array`.
template <class X>
concept StandardTuple = is_standard<X> && requires { std::tuple_size<X>::value; };

template <class X>
concept Variant = is_standard<X> && requires(const X& x) { x.valueless_by_exception(); };

template <class Class, class Member>
Class* declaring_class(Member Class::* member);

template <class X, class Base>
concept LargerThanStandard = is_standard<Base> && sizeof(X) > sizeof(Base);

/// A class that derives from a standard container or optional and adds members. nlohmann's binary
/// values do so too, but are known to be host data.
template <class X>
concept ExtendsStandard =
    !is_standard<X> && (!type_name<X>().starts_with("nlohmann::")) &&
    (LargerThanStandard<X, std::remove_pointer_t<decltype(declaring_class(&X::get_allocator))>> ||
     LargerThanStandard<X, std::remove_pointer_t<decltype(declaring_class(&X::has_value))>>);

template <class X>
concept Optional = requires(const X& x) { x.has_value() && &*x; } && !ExtendsStandard<X>;

template <class X>
concept SmartPointer = requires(const X& x) {
  typename X::element_type;
  x.get() == nullptr;
  *x;
};

template <class X>
concept Pointer = (std::is_pointer_v<X> && requires(X x) { *x; }) || SmartPointer<X>;

template <class X>
concept ReferenceWrapper = std::is_same_v<X, std::reference_wrapper<typename X::type>>;

/// The type that a pointer or an optional dereferences to.
template <class X>
using target_of = std::remove_cvref_t<decltype(*std::declval<const X&>())>;

template <class X>
concept Range = requires(const X& x) { std::begin(x) != std::end(x); };

template <class X>
using item_of = std::remove_cvref_t<decltype(*std::begin(std::declval<const X&>()))>;

template <class X>
concept Map = Range<X> && requires { typename X::mapped_type; };

/// A range with nothing in it but its items. Another class with `begin` may have more members.
template <class X>
concept Container =
    Range<X> &&
    (is_standard<X> || std::is_array_v<X> || std::is_trivially_destructible_v<X> ||
     (!std::is_aggregate_v<X> && requires { typename X::allocator_type; } && !ExtendsStandard<X>));

/// `std::function` or `std::any`.
template <class X>
concept ErasesType =
    requires(const X& x) { x.target_type(); } || requires(const X& x) { x.type().name(); };

template <class X, class Accessors>
struct find_listed_types;
template <class X, class... Accessors>
struct find_listed_types<X, boost::hana::tuple<Accessors...>> {
  using type = type_list<std::remove_cvref_t<decltype(boost::hana::second(
      std::declval<const Accessors&>())(std::declval<const X&>()))>...>;
};

/// The types of the members that a struct declares to Hana.
template <class X>
using listed_types =
    typename find_listed_types<X, std::remove_cvref_t<decltype(boost::hana::accessors<X>())>>::type;

/// The members are declared by `BOOST_HANA_DEFINE_STRUCT`, so they lie together and in its order.
template <class X>
concept DefinedByMacro = requires { typename X::hana_accessors_impl; };

/// Where the last listed member would end if `X` had no others.
template <class X, class... Listed>
constexpr std::size_t listed_end(type_list<Listed...> /*listed*/) {
  std::size_t end = std::is_polymorphic_v<X> ? sizeof(void*) : 0;
  [[maybe_unused]] const auto place = [&](std::size_t size, std::size_t alignment) {
    end = (DefinedByMacro<X> ? (end + alignment - 1) / alignment * alignment : end) + size;
  };
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a member may be a pointer
  (place(sizeof(Listed), alignof(Listed)), ...);
  return end;
}

}  // namespace berth::detail
