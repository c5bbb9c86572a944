// Making distributed tensors, converting between them, and computing with them. Everything is
// differentiable, and nothing waits.
#pragma once

#include <berth/nn/dropout.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/layout.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/parallel/detail/each_part.hpp>
#include <berth/parallel/detail/spread_slots.hpp>
#include <berth/tensor/autograd.hpp>

namespace berth {

/// Shards `x` along `axis` into parts of these sizes, by default as even as possible.
template <Device... To, Element T, Device From>
sharded<T, To...> shard(const tensor<T, From>& x, int axis,
                        const std::vector<std::int64_t>& sizes = {}) {
  using namespace detail;
  return access::typed<sharded<T, To...>>(
      shard_from(places_of<To...>(), variables(sizeof...(To), access::of(x)), axis, sizes));
}

/// Each device keeps a part of its own copy.
template <Device... D, Element T>
sharded<T, D...> shard(const replicated<T, D...>& x, int axis,
                       const std::vector<std::int64_t>& sizes = {}) {
  using namespace detail;
  return access::typed<sharded<T, D...>>(
      shard_from(places_of<D...>(), access::of(x).parts(), axis, sizes));
}

/// A reduce-scatter: each device adds up its part of the sum.
template <Device... D, Element T>
sharded<T, D...> shard(const partial<T, D...>& x, int axis,
                       const std::vector<std::int64_t>& sizes = {}) {
  return detail::access::typed<sharded<T, D...>>(
      detail::shards_of_sum(detail::access::of(x), axis, sizes));
}

/// Reshards along another axis or into other sizes. No device holds the whole.
template <Device... D, Element T>
sharded<T, D...> shard(const sharded<T, D...>& x, int axis,
                       const std::vector<std::int64_t>& sizes = {}) {
  return detail::access::typed<sharded<T, D...>>(
      detail::reshard(detail::access::of(x), axis, sizes));
}

template <Device... To, Element T, Device From>
replicated<T, To...> replicate(const tensor<T, From>& x) {
  using namespace detail;
  return as_replicated<T, To...>(copies_on(places_of<To...>(), access::of(x)));
}

template <Device... D, Element T>
replicated<T, D...> replicate(const sharded<T, D...>& x) {
  return detail::as_replicated<T, D...>(detail::copies_of_whole(detail::access::of(x)));
}

template <Device... D, Element T>
replicated<T, D...> replicate(const partial<T, D...>& x) {
  return detail::as_replicated<T, D...>(detail::copies_of_sum(detail::access::of(x)));
}

/// The same value as a sum, to add to another. No data crosses devices.
template <Element T, Device... D>
partial<T, D...> as_partial(const replicated<T, D...>& x) {
  return detail::access::typed<partial<T, D...>>(
      detail::first_and_zeros(detail::access::of(x).parts()));
}

template <Element T, Device... D>
partial<T, D...> as_partial(const sharded<T, D...>& x) {
  return detail::access::typed<partial<T, D...>>(detail::padded_parts(detail::access::of(x)));
}

/// The sum of these terms, which have one shape.
template <Element T, Device... D>
partial<T, D...> as_partial(const tensor<T, D>&... terms) {
  return detail::access::typed<partial<T, D...>>(
      detail::checked_terms({detail::access::of(terms)...}));
}

/// The value on any device. Terms of 16 bits are added in float.
template <Device To, Element T, Device... D>
tensor<T, To> sum_on(const partial<T, D...>& x) {
  using namespace detail;
  return access::make<T, To>(sum_of_parts(device_for<To>(), access::of(x)));
}

/// The whole on any device.
template <Device To, Element T, Device... D>
tensor<T, To> join_on(const sharded<T, D...>& x) {
  using namespace detail;
  return access::make<T, To>(joined_parts(device_for<To>(), access::of(x)));
}

/// That device's copy, or for another device a transfer of the first.
template <Device To, Element T, Device... D>
tensor<T, To> join_on(const replicated<T, D...>& x) {
  using source = std::conditional_t<detail::OneOf<To, D...>, To, detail::first_of<D...>>;
  return transfer<To>(detail::access::part<source>(x));
}

/// The part that lies on `D`: a tensor, or of a `sharded_weight` a `weight`.
template <Device D, class X>
  requires detail::is_sharded<X> && detail::lists<typename X::devices, D>
auto part_on(const X& x) {
  return detail::access::part<D>(x);
}

/// Calls `f` with each device's parts of the arguments. If all are replicated, so is the result,
/// and `f` must give the same on every device. Otherwise it is sharded as they are, with axes
/// counted from the end. Throws if they are sharded differently, or if `f` changes, moves or
/// contracts that axis.
template <class F, class X, class... More>
  requires detail::WholeOnOneList<X, More...>
auto on_each(F f, const X& x, const More&... more) {
  return detail::combined(std::move(f), x, more...);
}

/// Like the above, where the results are the shards of a tensor along `axis`.
template <class F, class X, class... More>
  requires detail::WholeOnOneList<X, More...>
auto on_each(int axis, F f, const X& x, const More&... more) {
  auto results =
      detail::results_of(typename X::devices{}, detail::result_kind::other, f, x, more...);
  return detail::access::typed<typename decltype(results)::template as<sharded>>(
      detail::shards(results.parts, axis));
}

/// Like `on_each`, where the results are the terms of a sum, as in a GEMM that contracts the
/// sharded axis. At least one argument is sharded.
template <class F, class X, class... More>
  requires detail::WholeOnOneList<X, More...> && detail::AnySharded<X, More...>
auto sum_of_each(F f, const X& x, const More&... more) {
  auto results =
      detail::results_of(typename X::devices{}, detail::result_kind::other, f, x, more...);
  return detail::access::typed<typename decltype(results)::template as<partial>>(
      detail::checked_terms(results.parts));
}

/// Each part becomes a leaf. Together they are one parameter, which is saved whole.
template <Floating T, Device... D>
sharded<T, D...> trainable(const sharded<T, D...>& x) {
  return detail::access::typed<sharded<T, D...>>(detail::trainable_shards(detail::access::of(x)));
}

/// One parameter on the first device, which gets the gradients of all copies. The others are
/// refreshed when they are next used after it has changed.
template <Floating T, Device... D>
replicated<T, D...> trainable(const replicated<T, D...>& x) {
  return detail::access::typed<replicated<T, D...>>(
      detail::replicas::trainable(detail::access::of(x).parts()));
}

/// The same elements, through which no gradient flows.
template <Element T, Device... D>
sharded<T, D...> detach(const sharded<T, D...>& x) {
  return {x.axis(), detach(detail::access::part<D>(x))...};
}

template <Element T, Device... D>
replicated<T, D...> detach(const replicated<T, D...>& x) {
  return on_each([](const auto& own) { return detach(own); }, x);
}

template <Element T, Device... D>
partial<T, D...> detach(const partial<T, D...>& x) {
  return as_partial(detach(detail::access::part<D>(x))...);
}

/// Overwrites `into`, which has the same shape and keeps its own sharding. Not differentiable.
template <Element T, Device From, Device... D>
void transfer(const tensor<T, From>& x, const sharded<T, D...>& into) {
  detail::write_shards(detail::access::of(x), detail::access::of(into));
}

template <Element T, Device... D>
void transfer(const sharded<T, D...>& x, const sharded<T, D...>& into) {
  detail::write_shards(detail::access::of(x), detail::access::of(into));
}

/// Overwrites all copies.
template <Element T, Device From, Device... D>
void transfer(const tensor<T, From>& x, const replicated<T, D...>& into) {
  transfer(x, join_on<detail::first_of<D...>>(into));
}

template <Element T, Device... D>
void transfer(const replicated<T, D...>& x, const replicated<T, D...>& into) {
  transfer(join_on<detail::first_of<D...>>(x), into);
}

/// With the mask that the whole tensor gets on one device, however it is sharded.
template <Floating T, Device... D>
sharded<T, D...> dropout(const sharded<T, D...>& x, float probability, std::uint64_t seed) {
  return detail::access::typed<sharded<T, D...>>(
      detail::dropout_shards(detail::access::of(x), probability, seed));
}

template <Floating T, Device... D>
replicated<T, D...> dropout(const replicated<T, D...>& x, float probability, std::uint64_t seed) {
  return on_each([&](const auto& own) { return dropout(own, probability, seed); }, x);
}

/// The mask is linear, so each term gets it.
template <Floating T, Device... D>
partial<T, D...> dropout(const partial<T, D...>& x, float probability, std::uint64_t seed) {
  return as_partial(dropout(detail::access::part<D>(x), probability, seed)...);
}

/// Consecutive slices of the whole with these `sizes`, such as the gate and `up` of a fused matrix
/// or of its output. Slices of the sharded axis are each resharded evenly over all devices.
template <Element T, Device... D>
std::vector<sharded<T, D...>> split(const sharded<T, D...>& x, detail::one_axis axis,
                                    const std::vector<std::int64_t>& sizes) {
  std::vector<sharded<T, D...>> sections;
  sections.reserve(sizes.size());
  for (detail::shards& each : detail::split_shards(detail::access::of(x), axis.number(), sizes))
    sections.push_back(detail::access::typed<sharded<T, D...>>(std::move(each)));
  return sections;
}

/// The same for a list in braces, so that `{4}` is one size and not a number of parts.
template <Element T, Device... D>
std::vector<sharded<T, D...>> split(const sharded<T, D...>& x, detail::one_axis axis,
                                    std::initializer_list<std::int64_t> sizes) {
  return split(x, axis, std::vector(sizes));
}

/// `parts` slices of one size. Throws unless that divides the axis.
template <Element T, Device... D>
std::vector<sharded<T, D...>> split(const sharded<T, D...>& x, detail::one_axis axis,
                                    std::int64_t parts) {
  return split(x, axis, detail::equal_parts(x.shape(), axis.number(), parts));
}

// Sharded tensors combine with each other and with numbers, and so do replicated ones. A partial
// sum is added to another, and is scaled by a number or by a replicated tensor.

template <class A, class B>
  requires detail::DistributedTerms<A, B>
auto operator+(const A& a, const B& b) {
  return detail::combined(std::plus<>(), a, b);
}

template <class A, class B>
  requires detail::DistributedTerms<A, B>
auto operator-(const A& a, const B& b) {
  return detail::combined(std::minus<>(), a, b);
}

template <class A, class B>
  requires detail::DistributedFactors<A, B>
auto operator*(const A& a, const B& b) {
  return detail::combined(std::multiplies<>(), a, b);
}

template <class A, class B>
  requires detail::DistributedQuotient<A, B>
auto operator/(const A& a, const B& b) {
  return detail::combined(std::divides<>(), a, b);
}

template <detail::Distributed A, class B>
  requires detail::DistributedTerms<A, B>
A& operator+=(A& a, const B& b) {
  return detail::updated_spread(a, a + b);
}

template <detail::Distributed A, class B>
  requires detail::DistributedTerms<A, B>
A& operator-=(A& a, const B& b) {
  return detail::updated_spread(a, a - b);
}

template <detail::Distributed A, class B>
  requires detail::DistributedFactors<A, B>
A& operator*=(A& a, const B& b) {
  return detail::updated_spread(a, a * b);
}

template <detail::Distributed A, class B>
  requires detail::DistributedQuotient<A, B>
A& operator/=(A& a, const B& b) {
  return detail::updated_spread(a, a / b);
}

template <detail::Distributed X>
X operator-(const X& x) {
  return x * -1;
}

}  // namespace berth

#include <berth/parallel/detail/spread_misuse.hpp>
