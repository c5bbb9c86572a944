// Compile-time errors for distributed tensors, which parallel/ defines.
#pragma once

#include <type_traits>

namespace berth {

template <class... D>
struct device_list;
template <class T, class... D>
class sharded;
template <class T, class... D>
class sharded_weight;
template <class T, class... D>
class replicated;
template <class T, class... D>
class partial;

namespace detail {

// Never defined: their names appear in compiler errors.
template <class One, class Other>
struct device_lists_differ_so_call_join_on_and_redistribute;
struct a_partial_sum_is_incomplete_so_call_sum_on_or_replicate;
struct a_distributed_tensor_does_not_fit_so_call_join_on_or_on_each;
struct each_replica_would_count_so_call_on_each_and_as_partial;
template <class Wanted>
struct another_placement_is_needed_so_call_shard_or_replicate;

template <class X>
inline constexpr bool is_sharded = false;
template <class T, class... D>
inline constexpr bool is_sharded<sharded<T, D...>> = true;
template <class T, class... D>
inline constexpr bool is_sharded<sharded_weight<T, D...>> = true;

template <class X>
inline constexpr bool is_replicated = false;
template <class T, class... D>
inline constexpr bool is_replicated<replicated<T, D...>> = true;

template <class X>
inline constexpr bool is_partial = false;
template <class T, class... D>
inline constexpr bool is_partial<partial<T, D...>> = true;

template <class X>
concept Distributed = is_sharded<X> || is_replicated<X> || is_partial<X>;

template <class X>
struct find_list {
  using type = void;
};
template <template <class...> class Template, class T, class... D>
  requires Distributed<Template<T, D...>>
struct find_list<Template<T, D...>> {
  using type = device_list<D...>;
};
template <template <class> class Options, class... D>
struct find_list<Options<device_list<D...>>> {
  using type = device_list<D...>;
};

/// The `device_list` of a distributed tensor or of a loss's options, or void.
template <class X>
using list_of = typename find_list<X>::type;

/// The advice for two device lists that differ, or else `Otherwise`. A void list is ignored.
template <class Otherwise, class... Lists>
struct list_mismatch : std::type_identity<Otherwise> {};
template <class Otherwise, class First, class Second, class... Rest>
struct list_mismatch<Otherwise, First, Second, Rest...>
    : std::conditional_t<
          std::is_void_v<First>, list_mismatch<Otherwise, Second, Rest...>,
          std::conditional_t<
              std::is_void_v<Second> || std::is_same_v<First, Second>,
              list_mismatch<Otherwise, First, Rest...>,
              std::type_identity<
                  device_lists_differ_so_call_join_on_and_redistribute<First, Second>>>> {};

/// The advice for arguments that no overload takes, of which some are distributed.
template <class... A>
struct distributed_mismatch
    : list_mismatch<
          std::conditional_t<(is_partial<A> || ...),
                             a_partial_sum_is_incomplete_so_call_sum_on_or_replicate,
                             a_distributed_tensor_does_not_fit_so_call_join_on_or_on_each>,
          list_of<A>...> {};

template <class... A>
using distributed_advice = typename distributed_mismatch<A...>::type;

/// The advice for passing a `Given` where the distributed tensor `Wanted` is needed.
template <class Wanted, class Given>
using placement_advice = typename list_mismatch<
    std::conditional_t<is_partial<Given>, a_partial_sum_is_incomplete_so_call_sum_on_or_replicate,
                       another_placement_is_needed_so_call_shard_or_replicate<Wanted>>,
    list_of<Wanted>, list_of<Given>>::type;

}  // namespace detail
}  // namespace berth
