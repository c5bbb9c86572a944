// Thrust algorithms on a tensor's device.
#pragma once

#include <berth/tensor/tensor.hpp>

#include <thrust/device_ptr.h>
#include <thrust/execution_policy.h>
#include <thrust/system/cuda/execution_policy.h>

#include <map>

namespace berth {
namespace detail {

/// Thrust's temporary memory, which it takes and frees in the order of the compute queue.
class thrust_scratch {
 public:
  using value_type = char;

  explicit thrust_scratch(device& place) : place_(&place) {}

  char* allocate(std::size_t bytes) {
    array block = detail::allocate(*place_, dtype::u8, {bytes});
    char* data = block.write().as<char>();
    if (place_->backend().host_memory) place_->record()->wait();
    blocks_.emplace(data, std::move(block));
    return data;
  }

  void deallocate(char* data, std::size_t /*bytes*/) { blocks_.erase(data); }

 private:
  device* place_;
  std::map<const char*, array> blocks_;
};

template <Device D>
auto plain_thrust_policy(thrust_scratch& scratch) {
  if constexpr (Gpu<D>)
    return thrust::cuda::par_nosync(scratch).on(stream_of<D>());
  else
    return thrust::host(scratch);
}

template <Device D>
using thrust_base = decltype(plain_thrust_policy<D>(std::declval<thrust_scratch&>()));

inline void* thrust_elements(const array& x, bool written) {
  require(x.dense(), "with_thrust: a tensor of shape ", x.extents, " has the strides ", x.strides,
          "; iterate over contiguous(x)");
  void* data = (written ? x.write() : x.read()).data;
  if (x.place().backend().host_memory) x.place().record()->wait();
  return data;
}

}  // namespace detail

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
    detail::use_listener::tell(detail::access::of(x).origin);
    void* data = detail::thrust_elements(detail::access::of(x).value, !std::is_const_v<T>);
    return iterator<T>(static_cast<T*>(data));
  }
};

/// Returns `work(policy)`; the policy is valid only in there. On a GPU, the card is current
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
