// The types and the rule by which a whole model is copied.
#pragma once

#include <berth/ops/transfer.hpp>
#include <berth/quant/weight.hpp>

namespace berth::detail {

template <class X>
concept WholeModel = !Tensor<X> && !Distributed<X> && HoldsTensors<X>;

/// Whether the floating-point template arguments of `X` are element types, and not host data.
template <class X>
concept HasElementTypes = !is_standard<X> && !HanaTuple<X> && HoldsTensors<X>;

template <class X, class To, class Arguments = type_arguments<X>>
struct recast : std::type_identity<X> {
  static constexpr bool possible = false;
};

template <class X, class To, class First, class... Rest>
struct recast<X, To, type_list<First, Rest...>> {
  template <class A>
  static constexpr bool changes = Floating<A> && HasElementTypes<std::remove_cv_t<X>>;
  template <class A>
  using argument = std::conditional_t<changes<A>, std::type_identity<To>, recast<A, To>>;
  using plain = typename template_parts<std::remove_cv_t<X>>::template with<argument>;

  using type = std::conditional_t<std::is_const_v<X>, const plain, plain>;
  static constexpr bool possible = changes<First> || recast<First, To>::possible ||
                                   (... || (changes<Rest> || recast<Rest, To>::possible));
};

/// The rule by which `rebuilt` copies tensors, or with `Shares` detaches them. Quantized weights
/// never change, so they are always shared.
template <bool Shares>
struct copy_rule {
  template <class Target, class X>
  static Target apply(const X& x) {
    if constexpr (Tensor<X>) {
      using T = typename Target::value_type;
      const variable& own = access::raw(x);
      return access::make<T, typename X::device_type>(
          Shares || !own ? variable(own.value)
                         : moving_leaves::current()->moved(own.value.place(), own, dtype_of<T>));
    } else if constexpr (requires {
                           x.is_quantized();
                           x.packed();
                         } && !Distributed<X>) {
      if (x.is_quantized()) return x.packed();
      return apply<tensor<typename Target::value_type, typename X::device_type>>(x.plain());
    } else {
      return transfer<device_of<X>>(x);
    }
  }
};

}  // namespace berth::detail
