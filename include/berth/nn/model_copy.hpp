// `clone`, `detach` and `cast` of a whole model. They take what `transfer` takes, and leave every
// tensor on its own device.
#pragma once

#include <berth/ops/transfer.hpp>
#include <berth/quant/weight.hpp>

namespace berth {
namespace detail {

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

}  // namespace detail

/// A copy whose trainable tensors are new leaves, as `copy.deepcopy` gives in PyTorch. Tied tensors
/// stay tied. Throws for a tensor that is computed from a trainable one.
template <detail::WholeModel Model>
Model clone(const Model& model) {
  detail::moving_leaves scope("clone");
  return detail::rebuilt<Model, detail::copy_rule<false>, Model>(model);
}

/// The same elements, of which none is trainable.
template <detail::WholeModel Model>
Model detach(const Model& model) {
  return detail::rebuilt<Model, detail::copy_rule<true>, Model>(model);
}

/// `clone`, with `To` for each element type among the model's template arguments. Tensors of a
/// fixed type, such as an adapter's, keep it.
template <Floating To, detail::WholeModel Model>
auto cast(const Model& model) {
  static_assert(detail::recast<Model, To>::possible,
                "cast cannot change this model, because its element type is fixed. Make it a "
                "template parameter: template <class T, class D>");
  detail::moving_leaves scope("cast");
  return detail::rebuilt<typename detail::recast<Model, To>::type, detail::copy_rule<false>, Model>(
      model);
}

}  // namespace berth
