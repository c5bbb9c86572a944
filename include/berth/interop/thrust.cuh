// Thrust algorithms on a tensor's device.
#pragma once

#include <berth/interop/detail/thrust_scratch.cuh>

#include <thrust/device_ptr.h>

namespace berth {

/// What `with_thrust` passes: an execution policy for `D`, and the only source of iterators, so
/// that a tensor on another device gives none. They run over a contiguous tensor in row-major
/// order.
template <Device D>
class thrust_policy : public detail::thrust_base<D> {
 public:
  template <class T>
  using iterator = std::conditional_t<Gpu<D>, thrust::device_ptr<T>, T*>;

  explicit thrust_policy(detail::thrust_scratch& scratch)
      : detail::thrust_base<D>(detail::plain_thrust_policy<D>(scratch)) {}

  /// For reading.
  template <class T>
  iterator<const T> cbegin(const tensor<T, D>& x) const {
    return first<const T>(x);
  }
  template <class T>
  iterator<const T> cend(const tensor<T, D>& x) const {
    return cbegin(x) + x.size();
  }

  /// For writing too. As with `mutable_data`, a `backward` that needs the old values then throws.
  template <class T>
  iterator<T> begin(const tensor<T, D>& x) const {
    return first<T>(x);
  }
  template <class T>
  iterator<T> end(const tensor<T, D>& x) const {
    return begin(x) + x.size();
  }

  template <class X, class Fix = detail::advice<D, X>>
  void cbegin(const X&) const = delete;
  template <class X, class Fix = detail::advice<D, X>>
  void cend(const X&) const = delete;
  template <class X, class Fix = detail::advice<D, X>>
  void begin(const X&) const = delete;
  template <class X, class Fix = detail::advice<D, X>>
  void end(const X&) const = delete;

 private:
  template <class T, class X>
  static iterator<T> first(const X& x) {
    detail::tensor_use_hook::notify(detail::access::of(x).origin);
    void* data = detail::thrust_elements(detail::access::of(x).value, !std::is_const_v<T>);
    return iterator<T>(static_cast<T*>(data));
  }
};

/// Returns `work(policy)`; the policy is valid only in there. A GPU is the current device
/// throughout and algorithms are queued on `D`'s stream: only those that need a value on the host
/// wait. On a CPU device, they run on this thread after the queued work.
template <Device D, std::invocable<const thrust_policy<D>&> Work>
auto with_thrust(Work work) {
  detail::device& place = detail::device_for<D>();
  detail::thrust_scratch scratch(place);
  const thrust_policy<D> policy(scratch);
  using result = decltype(work(policy));
  if constexpr (Cpu<D>) {
    place.record()->wait();
    return work(policy);
  } else if constexpr (std::is_void_v<result>) {
    enqueue<D>([&](CUstream_st*) { work(policy); });
  } else {
    std::optional<std::remove_cvref_t<result>> value;
    enqueue<D>([&](CUstream_st*) { value.emplace(work(policy)); });
    return std::move(*value);
  }
}

}  // namespace berth
