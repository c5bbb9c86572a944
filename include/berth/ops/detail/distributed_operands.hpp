// Which spread tensors the arithmetic operators take, so that their twins leave those alone.
#pragma once

#include <berth/ops/detail/elementwise.hpp>

namespace berth::detail {

template <class A, class B>
concept OnOneList = std::same_as<list_of<A>, list_of<B>>;

template <class X>
concept Whole = is_sharded<X> || is_replicated<X>;

/// Two sharded tensors, two replicated ones, or either and a number.
template <class A, class B>
concept Alike = (Whole<A> && Number<B>) || (Number<A> && Whole<B>) ||
                (Whole<A> && Whole<B> && is_sharded<A> == is_sharded<B> && OnOneList<A, B>);

template <class A, class B>
concept DistributedTerms = Alike<A, B> || (is_partial<A> && is_partial<B> && OnOneList<A, B>);

template <class A, class B>
concept DistributedQuotient =
    Alike<A, B> || (is_partial<A> && (Number<B> || (is_replicated<B> && OnOneList<A, B>)));

template <class A, class B>
concept DistributedFactors = DistributedQuotient<A, B> || DistributedQuotient<B, A>;

}  // namespace berth::detail
