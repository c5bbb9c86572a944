// Compile-time test of whether a type holds tensors.
#pragma once

#include <berth/ops/detail/forms.hpp>

#include <algorithm>

namespace berth {

/// Says that a class has no tensor where berth cannot look, such as among its private members:
///
///     template <> inline constexpr bool berth::hides_no_tensor<tokenizer> = true;
template <class X>
inline constexpr bool hides_no_tensor = false;

class checkpoint;
class peft_adapter;
class safetensors_file;
class token_dataset;
class trace;

namespace detail {

template <class X, class... Types>
concept OneOf = (std::is_same_v<X, Types> || ...);

template <class X>
concept HidesNothing = hides_no_tensor<X> ||
                       OneOf<X, checkpoint, peft_adapter, safetensors_file, token_dataset, trace>;

/// What a type holds. A composite has the maximum over its members.
enum class content : std::uint8_t { host_data, unknown, tensors };

template <class X, class... Outer>
constexpr content find_content();

/// `Outer` lists the enclosing classes, so that the search ends in a recursive type.
template <class X, class... Outer>
inline constexpr content content_of = find_content<std::remove_cvref_t<X>, Outer...>();

template <class X>
concept HoldsTensors = content_of<X> == content::tensors;

template <class... Outer, class... Parts>
constexpr content content_of_all(type_list<Parts...> /*parts*/) {
  return std::max({content::host_data, content_of<Parts, Outer...>...});
}

template <class T, content Least, class X, class... Outer>
concept ElementHolds = !OpenBase<T, X> && content_of<T, X, Outer...> >= Least;

template <content Least, class X, class... Outer>
struct holding {
  template <class T>
  static constexpr bool accepts = ElementHolds<T, Least, X, Outer...>;
};

/// How many elements of an aggregate have at least that content.
template <content Least, class X, class... Outer>
constexpr int elements_holding() {
  constexpr int found = passing<X, holding<Least, X, Outer...>>;
  if constexpr (found > 0 && Least == content::tensors)
    return found - passing<X, no_element>;
  else
    return found;
}

template <content Least, class... Outer, class... Listed>
constexpr int listed_holding(type_list<Listed...> /*listed*/) {
  return (0 + ... + int{content_of<Listed, Outer...> >= Least});
}

/// The content of an aggregate's members other than those of the types `Listed`.
template <class X, class Listed, class... Outer>
constexpr content content_besides() {
  constexpr int suspects = elements_holding<content::unknown, X, Outer...>();
  if constexpr (suspects == 0) {
    return content::host_data;
  } else {
    if (elements_holding<content::tensors, X, Outer...>() >
        listed_holding<content::tensors, X, Outer...>(Listed{}))
      return content::tensors;
    return HidesNothing<X> || suspects <= listed_holding<content::unknown, X, Outer...>(Listed{})
               ? content::host_data
               : content::unknown;
  }
}

/// The content of the members that a Hana struct does not list in its macro.
template <class X, class... Outer>
constexpr content unlisted_content() {
  // A member that holds a tensor is at least pointer-sized, which settles most structs.
  if constexpr (sizeof(X) < listed_end<X>(listed_types<X>{}) + sizeof(void*))
    return content::host_data;
  else if constexpr (element_count<X> > 0 && passing<X, closed_base<X>> == 0)
    return content_besides<X, listed_types<X>, Outer...>();
  else
    return HidesNothing<X> ? content::host_data : content::unknown;
}

/// A polymorphic pointee, whose dynamic type may have members that berth cannot see.
template <class X>
concept MayBeDerived = Complete<X> && std::is_polymorphic_v<X> && !std::is_final_v<X> &&
                       !is_standard<X> && !ListsParameters<X> && !HidesNothing<X>;

template <class X, class... Outer>
constexpr content pointer_content() {
  using target = target_of<X>;
  if constexpr (std::is_function_v<target> || (std::is_pointer_v<X> && !Complete<target>))
    return content::host_data;  // a callback, or a C library's handle
  else if constexpr (MayBeDerived<target>)
    return std::max(content::unknown, content_of<target, Outer...>);
  else
    return content_of<target, Outer...>;
}

template <class X, class... Outer>
constexpr content class_content() {
  if constexpr (Resident<X> || ListsParameters<X> || std::is_same_v<X, parameter>) {
    return content::tensors;
  } else if constexpr (std::is_empty_v<X>) {
    return content::host_data;
  } else if constexpr (NamesDevice<X>) {
    return HidesNothing<X> && !HanaStruct<X> && !std::is_aggregate_v<X> ? content::host_data
                                                                        : content::tensors;
  } else if constexpr (HanaStruct<X>) {
    return std::max(content_of_all<X, Outer...>(listed_types<X>{}),
                    unlisted_content<X, Outer...>());
  } else if constexpr (Pointer<X>) {
    return pointer_content<X, Outer...>();
  } else if constexpr (Optional<X>) {
    return content_of<target_of<X>, X, Outer...>;
  } else if constexpr (Container<X>) {
    return content_of<item_of<X>, X, Outer...>;
  } else if constexpr (is_standard<X> || HanaTuple<X>) {
    return ErasesType<X> ? content::unknown : content_of_all<Outer...>(type_arguments<X>{});
  } else if constexpr (element_count<X> > 0) {
    return content_besides<X, type_list<>, Outer...>();
  } else if constexpr (Range<X>) {
    return std::max(content::unknown, content_of<item_of<X>, X, Outer...>);
  } else {
    // A class that owns a tensor cannot be trivially destructible.
    return std::is_trivially_destructible_v<X> ? content::host_data : content::unknown;
  }
}

template <class X, class... Outer>
constexpr content find_content() {
  if constexpr (std::is_array_v<X>) {
    return content_of<std::remove_extent_t<X>, Outer...>;
  } else if constexpr (std::is_pointer_v<X> && Pointer<X>) {
    return pointer_content<X, Outer...>();
  } else if constexpr (!(std::is_class_v<X> || std::is_union_v<X>) || OneOf<X, Outer...>) {
    return content::host_data;
  } else if constexpr (!Complete<X>) {
    return HidesNothing<X> ? content::host_data : content::unknown;
  } else {
    constexpr content found = class_content<X, Outer...>();
    return found == content::unknown && HidesNothing<X> ? content::host_data : found;
  }
}

template <class X, class... Outer>
constexpr auto find_home();

template <class... Outer, class... Parts>
constexpr auto first_home(type_list<Parts...> /*parts*/) {
  return first_device<
      typename decltype(find_home<std::remove_cvref_t<Parts>, Outer...>())::type...>{};
}

template <class X, class... Outer>
constexpr auto find_home() {
  if constexpr (NamesDevice<X>)
    return std::type_identity<named_device<X>>{};
  else if constexpr (OneOf<X, Outer...> || !HoldsTensors<X>)
    return std::type_identity<void>{};
  else if constexpr (Bindable<X> && !is_standard<X>)
    return first_home<X, Outer...>(bound_types<X>{});
  else if constexpr (HanaStruct<X>)
    return first_home<X, Outer...>(listed_types<X>{});
  else
    return first_home<X, Outer...>(type_arguments<X>{});
}

/// The device that `X` names, or else that of its first tensor, or void.
template <class X>
using home_of = typename decltype(find_home<std::remove_cvref_t<X>>())::type;

template <class X>
[[deprecated(
    "berth cannot tell whether this class hides a tensor, which would be left out. Declare its "
    "members with BOOST_HANA_DEFINE_STRUCT, or say that it hides none: "
    "template <> inline constexpr bool berth::hides_no_tensor<X> = true;")]] void
may_hide_a_tensor() {}

template <class X>
inline constexpr bool never = false;

}  // namespace detail
}  // namespace berth
