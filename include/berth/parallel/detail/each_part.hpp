// Calling a function with each device's parts of spread tensors.
#pragma once

#include <berth/ops/detail/spread_operands.hpp>
#include <berth/parallel/spread_types.hpp>

#include <functional>

namespace berth::detail {

template <class List, class D>
inline constexpr bool lists = false;
template <class... All, class D>
inline constexpr bool lists<device_list<All...>, D> = occurrences<D, All...> > 0;

template <class... X>
concept WholeOnOneList =
    (Whole<X> && ...) && std::is_void_v<typename list_mismatch<void, list_of<X>...>::type>;

template <class T, class... D>
replicated<T, D...> as_replicated(variables parts) {
  return access::typed<replicated<T, D...>>(replicas(std::move(parts)));
}

template <class T, class... D>
struct part_results {
  template <template <class...> class Kind>
  using as = Kind<T, D...>;

  variables parts;
};

/// A number is the same for every device.
template <class D, class X>
auto part_or_number(const X& x) {
  if constexpr (Spread<X>)
    return access::part<D>(x);
  else
    return x;
}

template <class... D, class F, class... X>
auto results_of(device_list<D...> /*list*/, F& f, const X&... x) {
  const auto on = [&]<class On>(On) { return f(part_or_number<On>(x)...); };
  using T = element_of<decltype(on(first_of<D...>{}))>;
  static_assert((std::is_same_v<decltype(on(D{})), tensor<T, D>> && ...),
                "the function must return a tensor on the device of its arguments");
  return part_results<T, D...>{{access::of(on(D{}))...}};
}

/// Of those that are sharded: the axis from the end, and the sizes.
template <class... X>
std::vector<std::pair<int, std::vector<i64>>> cuts_of(const X&... x) {
  std::vector<std::pair<int, std::vector<i64>>> cuts;
  const auto add = [&]<class One>(const One& one) {
    if constexpr (is_sharded<One>) cuts.emplace_back(one.axis() - one.shape().rank(), one.sizes());
  };
  (add(x), ...);
  return cuts;
}

/// The result is a sum if an operand is, otherwise sharded if one is, and otherwise replicated.
template <class List, class F, class... X>
auto combined_on(List list, F f, const X&... x) {
  const auto cuts = cuts_of(x...);
  require_same_cut(cuts);
  auto results = results_of(list, f, x...);
  using kinds = decltype(results);
  if constexpr ((is_partial<X> || ...)) {
    return access::typed<typename kinds::template as<partial>>(results.parts);
  } else if constexpr ((is_sharded<X> || ...)) {
    return access::typed<typename kinds::template as<sharded>>(
        cut_as_before(results.parts, cuts[0].first, cuts[0].second));
  } else {
    return access::typed<typename kinds::template as<replicated>>(replicas(results.parts));
  }
}

template <class F, class... X>
auto combined(F f, const X&... x) {
  return combined_on(typename first_device<list_of<X>...>::type{}, std::move(f), x...);
}

}  // namespace berth::detail
