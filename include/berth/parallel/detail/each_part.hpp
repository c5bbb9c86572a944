// Calling a function with each device's parts of distributed tensors.
#pragma once

#include <berth/ops/detail/elementwise.hpp>
#include <berth/parallel/spread_types.hpp>

#include <functional>

namespace berth::detail {

template <class List, class D>
inline constexpr bool lists = false;
template <class... All, class D>
inline constexpr bool lists<device_list<All...>, D> = occurrences<D, All...> > 0;

template <class List>
struct list_head;
template <class First, class... Rest>
struct list_head<device_list<First, Rest...>> : std::type_identity<First> {};

template <class... X>
concept WholeOnOneList =
    (Whole<X> && ...) && std::is_void_v<typename list_mismatch<void, list_of<X>...>::type>;

template <class... X>
concept AnySharded = (is_sharded<X> || ...);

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
  if constexpr (Distributed<X>)
    return access::part<D>(x);
  else
    return x;
}

BERTH_LAZY inline variables plain_parts(const std::vector<weight_data>& parts) {
  variables all;
  all.reserve(parts.size());
  for (const weight_data& part : parts) all.push_back(part.plain);
  return all;
}

/// Throws unless the arguments of `on_each` are sharded alike, with their axes counted from the
/// end.
BERTH_LAZY void require_same_sharding(const std::vector<std::pair<int, std::vector<i64>>>& cuts);

/// A sharded argument of `on_each` or `sum_of_each`.
struct sharded_argument {
  variables parts;  ///< absent ones stand for those of a quantized weight
  int axis_from_end;
};

/// Calls `f` for the device at `index`. With `keeps_axis`, throws if the result is known not to be
/// a part along the arguments' axis.
BERTH_LAZY variable call_on_shard(const std::function<variable()>& f, std::size_t index,
                                  const std::vector<sharded_argument>& arguments, bool keeps_axis);

/// The results of `on_each`, which must still have the `sizes` of its arguments.
BERTH_LAZY shards sharded_as_before(variables results, int axis_from_end,
                                    const std::vector<i64>& sizes);

/// The arguments of `on_each` or `sum_of_each`, by their kind.
struct spread_arguments {
  std::vector<sharded_argument> cut;
  std::vector<const replicas*> copied;

  template <class... X>
  explicit spread_arguments(const X&... x) {
    (add(x), ...);
  }

  template <class X>
  void add(const X& x) {
    if constexpr (is_replicated<X>)
      copied.push_back(&access::of(x));
    else if constexpr (requires { x.plain(); })
      cut.push_back({plain_parts(access::of(x)), x.axis() - x.shape().rank()});
    else if constexpr (is_sharded<X>)
      cut.push_back({access::of(x).parts, x.axis() - x.shape().rank()});
  }
};

/// How the devices' results combine.
enum class result_kind : std::uint8_t { copies, same_sharding, other };

template <class... D, class F, class... X>
auto results_of(device_list<D...> /*list*/, result_kind kind, F& f, const X&... x) {
  const auto on = [&]<class On>(On) { return f(part_or_number<On>(x)...); };
  using T = element_of<decltype(on(first_of<D...>{}))>;
  static_assert((std::is_same_v<decltype(on(D{})), tensor<T, D>> && ...),
                "the function must return a tensor on the device of its arguments");
  const auto erased = [&]<class On>(On) -> std::function<variable()> {
    return [&on] { return access::take(on(On{})); };
  };
  const std::function<variable()> calls[] = {erased(D{})...};
  const spread_arguments arguments(x...);
  part_results<T, D...> results;
  for (const auto& call : calls) {
    results.parts.push_back(kind == result_kind::copies
                                ? call()
                                : call_on_shard(call, results.parts.size(), arguments.cut,
                                                kind == result_kind::same_sharding));
  }
  return results;
}

/// The axis, counted from the end, and the sizes of each sharded argument.
template <class... X>
std::vector<std::pair<int, std::vector<i64>>> shardings_of(const X&... x) {
  std::vector<std::pair<int, std::vector<i64>>> shardings;
  const auto add = [&]<class One>(const One& one) {
    if constexpr (is_sharded<One>)
      shardings.emplace_back(one.axis() - one.shape().rank(), one.sizes());
  };
  (add(x), ...);
  return shardings;
}

/// The result is a sum if an operand is, otherwise sharded if one is, and otherwise replicated.
template <class List, class F, class... X>
auto combined_on(List list, F f, const X&... x) {
  const auto shardings = shardings_of(x...);
  require_same_sharding(shardings);
  constexpr result_kind kind = (is_partial<X> || ...)   ? result_kind::other
                               : (is_sharded<X> || ...) ? result_kind::same_sharding
                                                        : result_kind::copies;
  [[maybe_unused]] const u64 start = next_moment();
  auto results = results_of(list, kind, f, x...);
  using kinds = decltype(results);
  if constexpr ((is_partial<X> || ...)) {
    return access::typed<typename kinds::template as<partial>>(results.parts);
  } else if constexpr ((is_sharded<X> || ...)) {
    return access::typed<typename kinds::template as<sharded>>(
        sharded_as_before(results.parts, shardings[0].first, shardings[0].second));
  } else {
    return access::typed<typename kinds::template as<replicated>>(
        replicas::returned(results.parts, spread_arguments(x...).copied, start));
  }
}

template <class F, class... X>
auto combined(F f, const X&... x) {
  return combined_on(typename first_device<list_of<X>...>::type{}, std::move(f), x...);
}

/// Compound assignment: `updated` for distributed tensors.
template <Distributed X, class Value>
X& updated_spread(X& x, const Value& value) {
  if constexpr (!is_partial<X> && std::is_same_v<X, Value>) {
    const auto first = access::part<typename list_head<typename X::devices>::type>(x);
    if (x.shape() == value.shape() && updates_in_place(access::of(first), first.shape())) {
      transfer(value, x);
      return x;
    }
  }
  return x = value;
}

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/each_part.inl>
#endif
