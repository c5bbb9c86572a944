// Collectives between the ranks of a job, typed by device.
#pragma once

#include <berth/parallel/transport.hpp>
#include <berth/tensor/detail/variable.hpp>
#include <berth/tensor/tensor.hpp>

namespace berth {

/// A process group of the device `D` of every rank. All ranks make their communicators, and call
/// the collectives, in the same order and with the same shapes. A collective runs on its own
/// stream, and only work that uses its result waits for it. For differentiable forms see
/// collectives.hpp. With a single rank, the result shares its elements with the argument.
template <Device D>
class communicator {
 public:
  /// The first one for `D` connects the ranks, and waits for them.
  explicit communicator(const rank_options& options = {})
      : group_{detail::connection_of(detail::device_for<D>(), options), options.deadline} {}

  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }

  /// The elementwise sum, maximum or minimum over the ranks. Integers are exact.
  template <Element T>
  [[nodiscard]] tensor<T, D> all_reduce(const tensor<T, D>& x,
                                        collective_op op = collective_op::sum) const {
    return run({.kind = detail::collective_kind::all_reduce, .op = op}, x);
  }

  /// Every rank's `x`, along a new first axis.
  template <Element T>
  [[nodiscard]] tensor<T, D> all_gather(const tensor<T, D>& x) const {
    return run({.kind = detail::collective_kind::all_gather}, x);
  }

  /// The `x` of rank `root`. The others' `x` gives only the shape.
  template <Element T>
  [[nodiscard]] tensor<T, D> broadcast(const tensor<T, D>& x, int root = 0) const {
    return run({.kind = detail::collective_kind::broadcast, .root = root}, x);
  }

  /// `x` is [ranks, ...]. Rank r gets the sum, maximum or minimum of all ranks' `x[r]`.
  template <Element T>
  [[nodiscard]] tensor<T, D> reduce_scatter(const tensor<T, D>& x,
                                            collective_op op = collective_op::sum) const {
    return run({.kind = detail::collective_kind::reduce_scatter, .op = op}, x);
  }

  /// `x` is [ranks, ...]. Rank r gets every rank's `x[r]`, in their order along the first axis.
  template <Element T>
  [[nodiscard]] tensor<T, D> all_to_all(const tensor<T, D>& x) const {
    return run({.kind = detail::collective_kind::all_to_all}, x);
  }

  /// Waits until every rank has called it, and has finished its work so far on `D`.
  void barrier() const { group_.barrier(detail::device_for<D>()); }

  template <class X, class... Rest, class Fix = detail::advice<D, X>>
  void all_reduce(const X&, const Rest&...) const = delete;
  template <class X, class Fix = detail::advice<D, X>>
  void all_gather(const X&) const = delete;
  template <class X, class... Rest, class Fix = detail::advice<D, X>>
  void broadcast(const X&, const Rest&...) const = delete;
  template <class X, class... Rest, class Fix = detail::advice<D, X>>
  void reduce_scatter(const X&, const Rest&...) const = delete;
  template <class X, class Fix = detail::advice<D, X>>
  void all_to_all(const X&) const = delete;

 private:
  friend struct detail::access;

  // A template, so that `communicator({})` means the default options.
  template <std::same_as<detail::rank_group> Group>
  explicit communicator(Group group) : group_(group) {}
  const detail::rank_group& erased() const { return group_; }

  template <class T>
  tensor<T, D> run(detail::collective call, const tensor<T, D>& x) const {
    return detail::access::make<T, D>(group_.run(std::move(call), detail::access::of(x).value));
  }

  detail::rank_group group_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/communicator.inl>
#endif
