// Rebuilds a struct or container with its tensors on the device `To`. In place of a device, `To`
// may be a rule, whose `apply<Target>(x)` converts each tensor or weight.
//
// The recursion follows the target type, whose members give the type of each part. That also works
// for nested classes, which have no device among their template arguments.
#pragma once

#include <berth/ops/detail/contents.hpp>

namespace berth::detail {

template <class X>
void refuse_fixed_device() {
  static_assert(never<X>,
                "transfer cannot move this type, because the device of a tensor in it is fixed. "
                "Make the device a template parameter: template <class D>");
}

template <class X>
void refuse_to_rebuild() {
  static_assert(never<X>,
                "transfer cannot build this type from its parts. Make it a struct without a base, "
                "a constructor or a C array, or declare all its members with "
                "BOOST_HANA_DEFINE_STRUCT. Hold each tensor by value, not by a reference, a raw "
                "pointer or a pointer to a base");
}

template <class X, std::size_t Spare>
struct followed_by_bytes {
  [[no_unique_address]] X first;
  std::array<char, Spare> spare;  ///< may lie in the padding at the end of `first`
};

/// Whether a struct has no member outside its Hana macro.
template <class X, class... Listed>
constexpr bool lists_all(type_list<Listed...> /*listed*/) {
  constexpr std::size_t end = listed_end<X>(type_list<Listed...>{});
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a member may be a pointer
  if constexpr ((0 + ... + sizeof(Listed)) == sizeof(X))
    return true;
  else if constexpr (std::is_aggregate_v<X>)
    return element_count<X> == sizeof...(Listed) && passing<X, closed_base<X>> == 0;
  else if constexpr (end < sizeof(X))
    return sizeof(X) - end < alignof(X) &&
           sizeof(followed_by_bytes<X, sizeof(X) - end>) == sizeof(X);
  else
    return end == sizeof(X);
}

template <class X, class... Members>
constexpr bool takes_values(type_list<Members...> /*members*/) {
  return requires { X{std::declval<Members>()...}; };
}

/// A Hana struct that is constructible from its listed members, in order.
template <class X>
concept BuiltFromListed = HanaStruct<X> && (DefinedByMacro<X> || !std::is_aggregate_v<X>) &&
                          lists_all<X>(listed_types<X>{}) && takes_values<X>(listed_types<X>{});

/// An aggregate that can be rebuilt member by member. A reference member would dangle. Both
/// reference and const members prevent assignment, but only a const one can be omitted from the
/// braces.
template <class X>
concept BuiltFromBound = Bindable<X> && (std::is_move_assignable_v<X> || BracesTake<X>) &&
                         takes_values<X>(bound_types<X>{});

template <class Part, class Whole>
bool lies_within(const Part& part, const Whole& whole) {
  const auto address = [](const auto& x) {
    return reinterpret_cast<std::uintptr_t>(std::addressof(x));
  };
  return address(part) - address(whole) < sizeof(Whole);
}

template <class X>
concept OwningPointer = is_standard<X> && SmartPointer<X> &&
                        std::is_constructible_v<X, std::unique_ptr<target_of<X>>> &&
                        (!std::is_polymorphic_v<target_of<X>> || std::is_final_v<target_of<X>>);

/// `Owner` is the nearest struct around `x`, for an error to name.
template <class Target, class To, class Owner, class X>
Target rebuilt(const X& x);

template <class Target, class To, class Owner, class... Types, class... Parts>
Target built_from(type_list<Types...> /*types*/, const Parts&... parts) {
  return Target{rebuilt<std::remove_cv_t<Types>, To, Owner>(parts)...};
}

template <class Target, class To, class Owner, class X, std::size_t... I>
Target rebuilt_tuple(const X& x, std::index_sequence<I...> /*positions*/) {
  return built_from<Target, To, Owner>(type_list<std::tuple_element_t<I, Target>...>{},
                                       std::get<I>(x)...);
}

template <class Target, class To, class Owner, std::size_t I = 0, class X>
Target rebuilt_variant(const X& x) {
  if constexpr (I + 1 < std::variant_size_v<X>) {
    if (x.index() != I) return rebuilt_variant<Target, To, Owner, I + 1>(x);
  }
  return Target(std::in_place_index<I>,
                rebuilt<std::variant_alternative_t<I, Target>, To, Owner>(std::get<I>(x)));
}

template <class Target, class To, class Owner, class X>
Target rebuilt_container(const X& x) {
  Target out;
  if constexpr (requires { Target(x.key_comp()); }) out = Target(x.key_comp());
  if constexpr (requires { out.reserve(x.size()); }) out.reserve(x.size());
  for (const auto& item : x) {
    if constexpr (Map<X>)
      out.emplace(item.first, rebuilt<typename Target::mapped_type, To, Owner>(item.second));
    else
      out.push_back(rebuilt<item_of<Target>, To, Owner>(item));
  }
  return out;
}

template <class X>
concept Growable =
    Container<X> && (Map<X> || requires(X x) { x.push_back(std::declval<item_of<X>>()); });

template <class Target, class To, class Owner, class X>
Target rebuilt(const X& x) {
  namespace hana = boost::hana;
  if constexpr (Resident<X> && !Device<To>) {
    return To::template apply<Target>(x);
  } else if constexpr (Resident<X>) {
    if constexpr (std::is_same_v<Target, rebound<X, To>>) {
      return transfer_rule<X>::template apply<To>(x);
    } else {
      refuse_fixed_device<Owner>();
      std::terminate();
    }
  } else if constexpr (std::is_same_v<Target, X> && !HoldsTensors<X>) {
    if constexpr (content_of<X> == content::unknown) may_hide_a_tensor<X>();
    return x;
  } else if constexpr (std::is_empty_v<X> && std::is_aggregate_v<X>) {
    return {};
  } else if constexpr (BuiltFromListed<X>) {
    return hana::unpack(hana::accessors<X>(), [&](const auto&... members) {
      return built_from<Target, To, X>(listed_types<Target>{}, hana::second(members)(x)...);
    });
  } else if constexpr (OwningPointer<X>) {
    if (!x) return nullptr;
    return std::make_unique<target_of<Target>>(rebuilt<target_of<Target>, To, Owner>(*x));
  } else if constexpr (Optional<X>) {
    if (!x.has_value()) return {};
    return rebuilt<target_of<Target>, To, Owner>(*x);
  } else if constexpr (Growable<X>) {
    return rebuilt_container<Target, To, Owner>(x);
  } else if constexpr (StandardTuple<X>) {
    return rebuilt_tuple<Target, To, Owner>(x, std::make_index_sequence<std::tuple_size_v<X>>{});
  } else if constexpr (HanaTuple<X>) {
    return hana::unpack(x, [](const auto&... items) {
      return built_from<Target, To, Owner>(type_arguments<Target>{}, items...);
    });
  } else if constexpr (Variant<X>) {
    return rebuilt_variant<Target, To, Owner>(x);
  } else if constexpr (BuiltFromBound<X>) {
    return with_members(x, [&x](const auto&... members) {
      // A reference member with a default initializer looks like a const member at compile time.
      if (!(lies_within(members, x) && ...))
        fail("transfer: ", type_name<X>(),
             " has a reference as a member; hold it by value or by a pointer");
      return built_from<Target, To, X>(bound_types<Target>{}, members...);
    });
  } else {
    refuse_to_rebuild<X>();
    std::terminate();
  }
}

}  // namespace berth::detail
