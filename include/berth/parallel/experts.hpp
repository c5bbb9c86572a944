// Expert parallelism: a layer's experts, sharded over devices.
#pragma once

#include <berth/nn/experts.hpp>
#include <berth/parallel/spread.hpp>

#include <tuple>

namespace berth {

/// Each device has some consecutive experts, in the order of the list, or none.
template <class T, class... D>
struct sharded_experts {
  BOOST_HANA_DEFINE_STRUCT(sharded_experts, (std::tuple<experts<T, D>...>, parts));

  /// Like `experts`. Each device's term is the sum over its own experts; `sum_on` adds the terms.
  partial<T, D...> operator()(const replicated<T, D...>& x,
                              const replicated<std::int32_t, D...>& chosen,
                              const replicated<float, D...>& weights) const {
    using namespace detail;
    const i64 all = (std::get<experts<T, D>>(parts).size() + ...);
    require(all > 0, "sharded_experts: no device has an expert");
    i64 first = 0;
    const auto term = [&]<class On>(const experts<T, On>& own) -> variable {
      if (own.size() == 0) return access::of(zeros<T, On>(x.shape()));
      const routing_data routes{
          access::of(access::part<On>(chosen)).value, access::of(access::part<On>(weights)), {}};
      return experts_variable(access::of(access::part<On>(x)), routes, access::of(own),
                              std::exchange(first, first + own.size()), all);
    };
    return access::typed<partial<T, D...>>(variables{term(std::get<experts<T, D>>(parts))...});
  }

  template <class X, class... More, class Fix = detail::placement_advice<replicated<T, D...>, X>>
  void operator()(const X&, const More&...) const = delete;
};

}  // namespace berth
