// Differentiable collectives of a `communicator`. Each one's backward pass is a collective too, so
// it must run on every rank, and in the same order.
//
// In the first five, the objective is the sum of all ranks' losses, as in torch.distributed.nn.
#pragma once

#include <berth/parallel/communicator.hpp>

namespace berth {

/// The sum over the ranks.
template <Floating T, Device D>
tensor<T, D> all_reduce(const communicator<D>& ranks, const tensor<T, D>& x) {
  using namespace detail;
  return access::make<T, D>(
      access::of(ranks).recorded(collective{.kind = collective_kind::all_reduce},
                                 collective{.kind = collective_kind::all_reduce}, access::of(x)));
}

template <Floating T, Device D>
tensor<T, D> all_gather(const communicator<D>& ranks, const tensor<T, D>& x) {
  using namespace detail;
  return access::make<T, D>(access::of(ranks).recorded(
      collective{.kind = collective_kind::all_gather},
      collective{.kind = collective_kind::reduce_scatter}, access::of(x)));
}

template <Floating T, Device D>
tensor<T, D> reduce_scatter(const communicator<D>& ranks, const tensor<T, D>& x) {
  using namespace detail;
  return access::make<T, D>(
      access::of(ranks).recorded(collective{.kind = collective_kind::reduce_scatter},
                                 collective{.kind = collective_kind::all_gather}, access::of(x)));
}

template <Floating T, Device D>
tensor<T, D> all_to_all(const communicator<D>& ranks, const tensor<T, D>& x) {
  using namespace detail;
  return access::make<T, D>(
      access::of(ranks).recorded(collective{.kind = collective_kind::all_to_all},
                                 collective{.kind = collective_kind::all_to_all}, access::of(x)));
}

/// The other ranks' `x` gets a gradient of zeros.
template <Floating T, Device D>
tensor<T, D> broadcast(const communicator<D>& ranks, const tensor<T, D>& x, int root = 0) {
  using namespace detail;
  return access::make<T, D>(
      access::of(ranks).recorded(collective{.kind = collective_kind::broadcast, .root = root},
                                 collective{.kind = collective_kind::all_reduce}, access::of(x)));
}

// Megatron's f and g, for tensor parallelism. Every rank computes the same loss, which counts once.

/// `x` itself, whose gradient is summed over the ranks: it goes before a column-parallel layer.
template <Floating T, Device D>
tensor<T, D> all_reduce_gradient(const communicator<D>& ranks, const tensor<T, D>& x) {
  using namespace detail;
  return access::make<T, D>(access::of(ranks).recorded(
      std::nullopt, collective{.kind = collective_kind::all_reduce}, access::of(x)));
}

/// The sum over the ranks, whose gradient passes unchanged: it goes after a row-parallel layer.
template <Floating T, Device D>
tensor<T, D> all_reduce_value(const communicator<D>& ranks, const tensor<T, D>& x) {
  using namespace detail;
  return access::make<T, D>(access::of(ranks).recorded(
      collective{.kind = collective_kind::all_reduce}, std::nullopt, access::of(x)));
}

template <class D, class X, class... Rest, class Fix = detail::advice<X, D>>
void all_reduce(const communicator<D>&, const X&, const Rest&...) = delete;
template <class D, class X, class... Rest, class Fix = detail::advice<X, D>>
void all_gather(const communicator<D>&, const X&, const Rest&...) = delete;
template <class D, class X, class... Rest, class Fix = detail::advice<X, D>>
void reduce_scatter(const communicator<D>&, const X&, const Rest&...) = delete;
template <class D, class X, class... Rest, class Fix = detail::advice<X, D>>
void all_to_all(const communicator<D>&, const X&, const Rest&...) = delete;
template <class D, class X, class... Rest, class Fix = detail::advice<X, D>>
void broadcast(const communicator<D>&, const X&, const Rest&...) = delete;
template <class D, class X, class... Rest, class Fix = detail::advice<X, D>>
void all_reduce_gradient(const communicator<D>&, const X&, const Rest&...) = delete;
template <class D, class X, class... Rest, class Fix = detail::advice<X, D>>
void all_reduce_value(const communicator<D>&, const X&, const Rest&...) = delete;

}  // namespace berth
