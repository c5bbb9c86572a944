// Reflection for aggregates that are not Hana structs.
//
// A probe converts to any type that its filter accepts. Trying to brace-initialize an aggregate
// from probes reveals how many members it has, and which of them pass a filter.
#pragma once

#include <berth/ops/detail/type_parts.hpp>

#include <exception>
#include <utility>

namespace berth::detail {

/// Never called. The conversions are `const`, so that a constructor that takes anything, as
/// `std::optional` has, is the better match and not an ambiguous one.
template <class Filter>
struct probe {
  template <class T>
    requires(Filter::template accepts<std::remove_cv_t<T>>)
  operator T() const&& {
    std::terminate();
  }
  template <class T>
    requires(Filter::template accepts<std::remove_cv_t<T>>)
  operator T&() const& {
    std::terminate();
  }
};

/// A non-empty aggregate base. By brace elision, a probe that rejects it goes on to its members.
template <class T, class X>
concept OpenBase = std::is_base_of_v<T, X> && std::is_aggregate_v<T> && !std::is_empty_v<T>;

template <class X>
struct any_element {
  template <class T>
  static constexpr bool accepts = !OpenBase<T, X>;
};

template <class X>
struct any_base {
  template <class T>
  static constexpr bool accepts = std::is_base_of_v<T, X> && !std::is_same_v<T, X>;
};

template <class T, class X>
concept ClosedBase = std::is_base_of_v<T, X> && !std::is_aggregate_v<T> && !std::is_empty_v<T>;

template <class X>
struct closed_base {
  template <class T>
  static constexpr bool accepts = ClosedBase<T, X>;
};

/// Matches only members that are constructible from anything, such as `std::any`.
struct no_element {
  template <class T>
  static constexpr bool accepts = false;
};

template <class X, class... Probes>
concept BracesTake = requires { X{Probes{}...}; };

/// Whether `X` takes a probe for each index, with `Filter` at the position `At`.
template <class X, class Filter, std::size_t At, std::size_t... I>
constexpr bool takes_at(std::index_sequence<I...> /*positions*/) {
  return BracesTake<X, probe<std::conditional_t<I == At, Filter, any_element<X>>>...>;
}

template <class X, std::size_t Count>
inline constexpr bool takes_elements = takes_at<X, void, Count>(std::make_index_sequence<Count>{});

inline constexpr std::size_t most_elements = 64;

template <class X, std::size_t Count = 1>
constexpr std::size_t count_elements() {
  if constexpr (!std::is_aggregate_v<X> || std::is_empty_v<X> || Count > most_elements)
    return 0;
  else if constexpr (takes_elements<X, Count> && !takes_elements<X, Count + 1>)
    return Count;
  else
    return count_elements<X, Count + 1>();
}

/// The members of `X` and of its bases, an array's elements one by one. 0 if they cannot be
/// counted.
template <class X>
inline constexpr std::size_t element_count = count_elements<X>();

template <class X, class Filter, std::size_t... I>
constexpr int count_passing(std::index_sequence<I...> /*positions*/) {
  return (0 + ... + int{takes_at<X, Filter, I>(std::index_sequence<I...>{})});
}

/// How many elements pass `Filter`, or can be made from anything.
template <class X, class Filter>
inline constexpr int passing =
    count_passing<X, Filter>(std::make_index_sequence<element_count<X>>{});

inline constexpr std::size_t most_bindings = 24;

template <class X, std::size_t>
using any_probe = probe<any_element<X>>;

template <class X, std::size_t... Before, std::size_t... After>
constexpr bool takes_braces_between(std::index_sequence<Before...> /*before*/,
                                    std::index_sequence<After...> /*after*/) {
  return requires { X{any_probe<X, Before>{}..., {}, any_probe<X, After>{}...}; };
}

/// Whether the member at `At` is a C array: `{}` then consumes all its elements, which leaves too
/// few for the remaining probes.
template <class X, std::size_t At>
concept ArrayAt =
    takes_braces_between<X>(std::make_index_sequence<At>{}, std::index_sequence<>{}) &&
    !takes_braces_between<X>(std::make_index_sequence<At>{},
                             std::make_index_sequence<element_count<X> - At - 1>{});

template <class X, std::size_t... I>
constexpr bool has_only_own_members(std::index_sequence<I...> /*positions*/) {
  // A base comes first, and stands for any number of elements. A `std::any` would pass for one.
  const bool has_base = (takes_at<X, any_base<X>, 0>(std::make_index_sequence<I + 1>{}) || ...) &&
                        !takes_at<X, no_element, 0>(std::index_sequence<I...>{});
  return !has_base && !(ArrayAt<X, I> || ...);
}

/// An aggregate without a base or a C array, which a structured binding can take apart.
template <class X>
concept Bindable = element_count<X> > 0 &&
                   element_count<X> <= most_bindings&& has_only_own_members<X>(
                                           std::make_index_sequence<element_count<X>>{});

// Only a macro can write a binding for each count.
#define BERTH_BIND(count, ...)                 \
  if constexpr (element_count<X> == (count)) { \
    const auto& [__VA_ARGS__] = whole;         \
    return use(__VA_ARGS__);                   \
  }

/// `use(members...)`.
template <Bindable X, class Use>
auto with_members(const X& whole, const Use& use) {
  // clang-format off
  BERTH_BIND(1, a)
  BERTH_BIND(2, a, b)
  BERTH_BIND(3, a, b, c)
  BERTH_BIND(4, a, b, c, d)
  BERTH_BIND(5, a, b, c, d, e)
  BERTH_BIND(6, a, b, c, d, e, f)
  BERTH_BIND(7, a, b, c, d, e, f, g)
  BERTH_BIND(8, a, b, c, d, e, f, g, h)
  BERTH_BIND(9, a, b, c, d, e, f, g, h, i)
  BERTH_BIND(10, a, b, c, d, e, f, g, h, i, j)
  BERTH_BIND(11, a, b, c, d, e, f, g, h, i, j, k)
  BERTH_BIND(12, a, b, c, d, e, f, g, h, i, j, k, l)
  BERTH_BIND(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  BERTH_BIND(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  BERTH_BIND(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  BERTH_BIND(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  BERTH_BIND(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  BERTH_BIND(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  BERTH_BIND(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  BERTH_BIND(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
  BERTH_BIND(21, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u)
  BERTH_BIND(22, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v)
  BERTH_BIND(23, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w)
  BERTH_BIND(24, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x)
  // clang-format on
}

#undef BERTH_BIND

struct member_types {
  template <class... Members>
  type_list<Members...> operator()(const Members&... /*members*/) const {
    return {};
  }
};

/// The members' types, without `const` or a reference.
template <class X>
using bound_types = decltype(with_members(std::declval<const X&>(), member_types{}));

}  // namespace berth::detail
