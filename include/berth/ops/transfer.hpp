// The only way from one device to another.
#pragma once

#include <berth/tensor/tensor.hpp>

#include <boost/hana/accessors.hpp>
#include <boost/hana/concept/struct.hpp>
#include <boost/hana/define_struct.hpp>
#include <boost/hana/second.hpp>
#include <boost/hana/tuple.hpp>
#include <boost/hana/unpack.hpp>

#include <optional>
#include <vector>

namespace berth {
namespace detail {

inline constexpr const char* transfer_name = "transfer";

variable transferred(device& target, const variable& x);

void transfer_into(const variable& from, const variable& to);

/// `T` with every tag among its template arguments replaced by `To`.
template <class T, class To>
struct rebind {
  using type = std::conditional_t<Device<T>, To, T>;
};
template <template <class...> class Template, class... Arguments, class To>
struct rebind<Template<Arguments...>, To> {
  using type = Template<typename rebind<Arguments, To>::type...>;
};
template <class T, class To>
using rebound = typename rebind<T, To>::type;

/// How a type travels. A new kind of device-resident value specialises this, with
/// `template <Device To> static auto apply(const T&)`. What names no device is copied.
template <class T>
struct transfer_rule {
  template <Device To>
  static rebound<T, To> apply(const T& value) {
    if constexpr (boost::hana::Struct<T>::value) {
      return boost::hana::unpack(boost::hana::accessors<T>(), [&](const auto&... members) {
        return rebound<T, To>{member<To>(boost::hana::second(members)(value))...};
      });
    } else {
      static_assert(
          std::is_void_v<device_of<T>>,
          "transfer moves a struct whose members are declared with BOOST_HANA_DEFINE_STRUCT");
      return value;
    }
  }

  template <Device To, class Member>
  static auto member(const Member& value) {
    static_assert(!std::is_void_v<device_of<T>> || std::is_void_v<device_of<Member>>,
                  "transfer needs the struct's device to be one of its template parameters");
    return transfer_rule<Member>::template apply<To>(value);
  }
};

template <class T, class D>
struct transfer_rule<tensor<T, D>> {
  template <Device To>
  static tensor<T, To> apply(const tensor<T, D>& x) {
    return access::make<T, To>(transferred(device_for<To>(), access::raw(x)));
  }
};

template <class T>
struct transfer_rule<std::optional<T>> {
  template <Device To>
  static std::optional<rebound<T, To>> apply(const std::optional<T>& value) {
    if (!value) return std::nullopt;
    return transfer_rule<T>::template apply<To>(*value);
  }
};

template <class T>
struct transfer_rule<std::vector<T>> {
  template <Device To>
  static std::vector<rebound<T, To>> apply(const std::vector<T>& values) {
    std::vector<rebound<T, To>> out;
    out.reserve(values.size());
    for (const T& value : values) out.push_back(transfer_rule<T>::template apply<To>(value));
    return out;
  }
};

}  // namespace detail

/// `x` on the device `To`: a tensor, a quantized weight, or a Hana struct, vector or optional of
/// them. Its backward is the reverse transfer. To the same device it is free. Between devices of
/// one kind the copy is queued; between a CPU and a GPU the host waits for the source.
template <Device To, class X>
detail::rebound<X, To> transfer(const X& x) {
  return detail::transfer_rule<X>::template apply<To>(x);
}

/// Overwrites `into`, which has the same shape and is on any device. Not differentiable.
template <Element T, Device From, Device To>
void transfer(const tensor<T, From>& x, const tensor<T, To>& into) {
  detail::transfer_into(detail::access::of(x), detail::access::of(into));
}

template <class T, class From, class U, class To,
          class Fix = detail::conversion_advice<U, To, T, To>>
void transfer(const tensor<T, From>&, const tensor<U, To>&) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/impl/transfer.hpp>
#endif
