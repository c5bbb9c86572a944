// Deleted overloads that name the fix when a distributed tensor is misused. Functions of several
// tensors, and those that take only some element types, have their own.
#pragma once

#include <berth/parallel/detail/each_part.hpp>

namespace berth {

template <class F, class... X, class Fix = detail::distributed_advice<F, X...>>
  requires(!detail::WholeOnOneList<X...> && !std::is_integral_v<F>)
void on_each(F, const X&...) = delete;
template <class F, class... X, class Fix = detail::distributed_advice<X...>>
  requires(!detail::WholeOnOneList<X...>)
void on_each(int, F, const X&...) = delete;
template <class F, class... X, class Fix = detail::distributed_advice<X...>>
  requires(!detail::WholeOnOneList<X...>)
void sum_of_each(F, const X&...) = delete;
template <class F, class... X,
          class Fix = detail::each_replica_would_count_so_call_on_each_and_as_partial>
  requires(detail::WholeOnOneList<X...> && !detail::AnySharded<X...>)
void sum_of_each(F, const X&...) = delete;

template <Device To, detail::Distributed X, class Fix = detail::distributed_advice<X>>
void sum_on(const X&) = delete;
template <Device To, detail::Distributed X, class Fix = detail::distributed_advice<X>>
void join_on(const X&) = delete;
template <Device D, class T, class... All,
          class Fix = detail::distributed_advice<partial<T, All...>>>
void part_on(const partial<T, All...>&) = delete;
template <Element To, detail::Distributed X, class Fix = detail::distributed_advice<X>>
void cast(const X&) = delete;
template <Device To, template <class...> class Kind, class T, class... D,
          class Fix = detail::distributed_advice<Kind<T, D...>>>
  requires detail::Distributed<Kind<T, D...>>
void transfer(const Kind<T, D...>&) = delete;

template <Device... To, detail::Distributed X, class... Rest,
          class Fix = detail::distributed_advice<X, replicated<float, To...>>>
  requires(sizeof...(To) > 0 && !std::same_as<device_list<To...>, typename X::devices>)
void shard(const X&, const Rest&...) = delete;
template <Device... To, detail::Distributed X,
          class Fix = detail::distributed_advice<X, replicated<float, To...>>>
  requires(sizeof...(To) > 0 && !std::same_as<device_list<To...>, typename X::devices>)
void replicate(const X&) = delete;
template <detail::Distributed X, class... Rest, class Fix = detail::distributed_advice<X>>
void concatenate(const std::vector<X>&, const Rest&...) = delete;
template <detail::Distributed X, class... Rest, class Fix = detail::distributed_advice<X>>
void stack(const std::vector<X>&, const Rest&...) = delete;

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define BERTH_PLAIN_PAIR(name)                                              \
  template <class A, class B, class Fix = detail::distributed_advice<A, B>> \
    requires(detail::Distributed<A> || detail::Distributed<B>)              \
  void name(const A&, const B&) = delete
// NOLINTEND(bugprone-macro-parentheses)
BERTH_PLAIN_PAIR(operator<);
BERTH_PLAIN_PAIR(operator<=);
BERTH_PLAIN_PAIR(operator>);
BERTH_PLAIN_PAIR(operator>=);
BERTH_PLAIN_PAIR(operator==);
BERTH_PLAIN_PAIR(operator!=);
BERTH_PLAIN_PAIR(backward);
BERTH_PLAIN_PAIR(transfer);
#undef BERTH_PLAIN_PAIR

// The second form takes a braced list, such as a shape.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define BERTH_PLAIN_ONLY(name)                                                               \
  template <detail::Distributed X, class... Rest, class Fix = detail::distributed_advice<X>> \
  void name(const X&, const Rest&...) = delete;                                              \
  template <detail::Distributed X, class... Rest, class Fix = detail::distributed_advice<X>> \
  void name(const X&, std::initializer_list<std::int64_t>, const Rest&...) = delete
// NOLINTEND(bugprone-macro-parentheses)
BERTH_PLAIN_ONLY(abs);
BERTH_PLAIN_ONLY(amax);
BERTH_PLAIN_ONLY(amin);
BERTH_PLAIN_ONLY(argmax);
BERTH_PLAIN_ONLY(clamp);
BERTH_PLAIN_ONLY(clone);
BERTH_PLAIN_ONLY(contiguous);
BERTH_PLAIN_ONLY(cumsum);
BERTH_PLAIN_ONLY(detach);
BERTH_PLAIN_ONLY(expand);
BERTH_PLAIN_ONLY(gather);
BERTH_PLAIN_ONLY(index_add);
BERTH_PLAIN_ONLY(index_select);
BERTH_PLAIN_ONLY(mean);
BERTH_PLAIN_ONLY(one_hot);
BERTH_PLAIN_ONLY(pad);
BERTH_PLAIN_ONLY(permute);
BERTH_PLAIN_ONLY(quantize);
BERTH_PLAIN_ONLY(reshape);
BERTH_PLAIN_ONLY(slice);
BERTH_PLAIN_ONLY(sort);
BERTH_PLAIN_ONLY(squeeze);
BERTH_PLAIN_ONLY(sum);
BERTH_PLAIN_ONLY(to_scalar);
BERTH_PLAIN_ONLY(to_vector);
BERTH_PLAIN_ONLY(topk);
BERTH_PLAIN_ONLY(transpose);
BERTH_PLAIN_ONLY(unsqueeze);
BERTH_PLAIN_ONLY(until);
#undef BERTH_PLAIN_ONLY

template <detail::Distributed X, class... Rest, class Fix = detail::distributed_advice<X>>
  requires(!detail::is_sharded<X>)
void split(const X&, const Rest&...) = delete;

}  // namespace berth
