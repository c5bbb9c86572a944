// Lists a member for Hana by hand. BOOST_HANA_DEFINE_STRUCT cannot give one a default value.
#pragma once

#include <berth/ops/detail/forms.hpp>

#include <utility>

namespace berth::detail {

template <auto Member>
struct member_getter {
  template <class X>
  constexpr decltype(auto) operator()(X&& x) const {
    return (std::forward<X>(x).*Member);
  }
};

}  // namespace berth::detail

// An entry of the tuple that `hana_accessors_impl::apply()` returns. List the members in order.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#define BERTH_LISTED_MEMBER(type, name) \
  boost::hana::make_pair(BOOST_HANA_STRING(#name), detail::member_getter<&type::name>{})
// NOLINTEND(bugprone-macro-parentheses)
