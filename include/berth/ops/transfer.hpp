// The only way from one device to another.
#pragma once

#include <berth/ops/detail/rebuild.hpp>
#include <berth/tensor/tensor.hpp>

#include <optional>
#include <vector>

namespace berth {

/// `x` on the device `To`: a tensor, a quantized weight, or a struct, container, tuple, optional,
/// variant or smart pointer of them. Host data in it is copied. What cannot be moved whole does not
/// compile. Its backward is the reverse transfer. To the same device it is free. Between devices of
/// one kind the copy is queued; between a CPU and a GPU the host waits for the source.
template <Device To, class X>
detail::rebound<X, To> transfer(const X& x) {
  if constexpr (detail::Resident<X>)
    return detail::transfer_rule<X>::template apply<To>(x);
  else
    return detail::rebuilt<detail::rebound<X, To>, To, X>(x);
}

/// Overwrites `into`, which has the same shape and is on any device. Not differentiable.
template <Element T, Device From, Device To>
void transfer(const tensor<T, From>& x, const tensor<T, To>& into) {
  transfer_into(detail::access::of(x), detail::access::of(into));
}

template <class T, class From, class U, class To,
          class Fix = detail::conversion_advice<U, To, T, To>>
void transfer(const tensor<T, From>&, const tensor<U, To>&) = delete;

namespace detail {

/// The scope of `transfer_trainable`. In it, this thread's transfers always copy, make new leaves
/// instead of nodes, and copy tied tensors once.
class moving_leaves {
 public:
  BERTH_SHARED static moving_leaves*& current() {
    thread_local moving_leaves* innermost = nullptr;
    return innermost;
  }

  /// `operation` names the caller in an error.
  explicit moving_leaves(const char* operation = "transfer_trainable") : operation_(operation) {}

  BERTH_LAZY variable moved(device& target, const variable& x, dtype type);

 private:
  struct move {
    variable from, to;
  };

  const char* operation_;
  std::vector<move> moves_;
  scoped_value<moving_leaves*> scope_{current(), this};
};

}  // namespace detail

/// A copy of `model` on the device `To`, also if it is there already. Each trainable tensor becomes
/// a new leaf, with the gradient that it has so far, and tied tensors stay tied. An optimizer of
/// the old model does not know the new leaves. Throws for a tensor that is computed from a
/// trainable one.
template <Device To, class Model>
detail::rebound<Model, To> transfer_trainable(const Model& model) {
  detail::moving_leaves scope;
  return transfer<To>(model);
}

namespace detail {

BERTH_LAZY variable transferred(device& target, const variable& x);

BERTH_LAZY void transfer_into(const variable& from, const variable& to);

/// Whether two handles are tied: the same elements, and the same gradient if they have one.
BERTH_LAZY bool is_same_tensor(const variable& a, const variable& b);

template <class T, class D>
struct transfer_rule<tensor<T, D>> {
  template <Device To>
  static tensor<T, To> apply(const tensor<T, D>& x) {
    return access::make<T, To>(transferred(device_for<To>(), access::raw(x)));
  }
};

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/transfer.inl>
#endif
