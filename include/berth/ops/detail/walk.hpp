// Visiting every tensor in a value, with the path of members that leads to it.
//
// A visitor derives from `walker`. It says which types it handles itself in `takes<X>`, which must
// include all that are `Resident`, and gets those in `take(path, x)`.
#pragma once

#include <berth/ops/detail/contents.hpp>

#include <cstdio>
#include <string>
#include <vector>

namespace berth::detail {

[[gnu::noinline]] inline std::string member_path(const std::string& path, std::string_view member) {
  return text(path, path.empty() ? "" : ".", member);
}

/// A struct and its first member have one address, so the type is part of an object's identity.
struct object_id {
  const void* address;
  std::string_view type;

  friend bool operator==(const object_id&, const object_id&) = default;
};

template <class X>
const void* address_of(const X& x) {
  return static_cast<const void*>(std::addressof(x));
}

template <class X>
object_id id_of(const X& x) {
  static constexpr std::string_view name = type_name<X>();
  return {address_of(x), name};
}

/// Keeps an object on a stack until the end of the scope.
class visiting {
 public:
  [[gnu::noinline]] visiting(std::vector<object_id>& stack, object_id object)
      : stack_(&stack), again_(std::find(stack.begin(), stack.end(), object) != stack.end()) {
    stack.push_back(object);
  }
  visiting(const visiting&) = delete;
  visiting& operator=(const visiting&) = delete;
  ~visiting() { stack_->pop_back(); }

  /// Whether the object was already on the stack, as in a cycle of pointers.
  bool again() const { return again_; }

 private:
  std::vector<object_id>* stack_;
  bool again_;
};

struct walker {
  /// Whether members without a Hana name are refused. Otherwise they are named by position.
  static constexpr bool needs_names = false;
  /// Whether errors and warnings are deferred to run time, for code that may never run.
  static constexpr bool defers_errors = false;

  std::vector<object_id> inside;
};

template <class Visitor, class X>
void refuse_hidden_tensors() {
  if constexpr (Visitor::defers_errors) {
    fail("parameters: berth cannot reach all tensors in ", type_name<X>(),
         "; declare them with BOOST_HANA_DEFINE_STRUCT, and make a base that has any a member");
  } else {
    static_assert(never<X>,
                  "berth cannot reach, or has no name for, some tensors in this type. Declare them "
                  "with BOOST_HANA_DEFINE_STRUCT, and make a base that has any a member");
  }
}

template <class Visitor, class X>
void warn_of_hidden_tensors() {
  if constexpr (Visitor::defers_errors) {
    [[maybe_unused]] static const int once =
        std::fputs(text("berth: parameters cannot tell whether ", type_name<X>(),
                        " hides a tensor; if it does not, specialise berth::hides_no_tensor\n")
                       .c_str(),
                   stderr);
  } else {
    may_hide_a_tensor<X>();
  }
}

template <class Visitor, class X>
void walk_into(Visitor& visitor, const std::string& path, X& x);

template <class Visitor, class X>
void walk(Visitor& visitor, const std::string& path, X&& x) {
  using type = std::remove_cvref_t<X>;
  if constexpr (Visitor::template takes<type>)
    visitor.take(path, x);
  else if constexpr (content_of<type> == content::tensors)
    walk_into(visitor, path, x);
  else if constexpr (content_of<type> == content::unknown)
    warn_of_hidden_tensors<Visitor, type>();
}

/// Walks the members that are not at one of the addresses `listed`, by their positions.
template <class Visitor, class X>
void walk_unnamed(Visitor& visitor, const std::string& path, const X& x,
                  std::initializer_list<const void*> listed) {
  if constexpr (Bindable<X> && !Visitor::needs_names) {
    with_members(x, [&](const auto&... members) {
      int index = 0;
      const auto next = [&](const auto& member) {
        if (std::find(listed.begin(), listed.end(), address_of(member)) == listed.end())
          walk(visitor, member_path(path, text(index)), member);
        ++index;
      };
      (next(members), ...);
    });
  } else {
    refuse_hidden_tensors<Visitor, X>();
  }
}

template <class Visitor, class X>
void walk_struct(Visitor& visitor, const std::string& path, X& x) {
  namespace hana = boost::hana;
  using type = std::remove_cv_t<X>;
  static const auto accessors = hana::accessors<type>();  // so that no code builds them
  hana::unpack(accessors, [&](const auto&... members) {
    (walk(visitor, member_path(path, hana::first(members).c_str()), hana::second(members)(x)), ...);
    if constexpr (unlisted_content<type>() == content::tensors)
      walk_unnamed(visitor, path, x, {address_of(hana::second(members)(x))...});
    else if constexpr (unlisted_content<type>() == content::unknown)
      warn_of_hidden_tensors<Visitor, type>();
  });
}

template <class Key>
concept Nameable = std::is_integral_v<Key> || std::is_convertible_v<const Key&, std::string_view>;

template <class X>
concept MapWithNames = Map<X> && Nameable<typename X::key_type>;

template <class Visitor, class X>
void walk_range(Visitor& visitor, const std::string& path, X& x) {
  using type = std::remove_cv_t<X>;
  if constexpr (!Container<type> && !std::is_aggregate_v<type> && !HidesNothing<type>)
    warn_of_hidden_tensors<Visitor, type>();
  [[maybe_unused]] std::size_t index = 0;
  for (auto&& item : x) {
    if constexpr (MapWithNames<type>)
      walk(visitor, member_path(path, text(item.first)), item.second);
    else
      walk(visitor, member_path(path, text(index++)), item);
  }
}

/// An aggregate with `begin` is traversed as a range only if no other member may hold a tensor.
template <class X>
concept OnlyItems =
    Container<X> ||
    (Range<X> && (!std::is_aggregate_v<X> || (elements_holding<content::unknown, X>() == 1 &&
                                              content_of<item_of<X>> != content::host_data)));

/// Walks the parts of `x`, even if the visitor takes its type.
template <class Visitor, class X>
void walk_into(Visitor& visitor, const std::string& path, X& x) {
  using type = std::remove_cv_t<X>;
  const visiting here(visitor.inside, id_of(x));
  if (here.again()) return;
  [[maybe_unused]] const auto each = [&](auto&... items) {
    int index = 0;
    (walk(visitor, member_path(path, text(index++)), items), ...);
  };
  if constexpr (HanaStruct<type>) {
    walk_struct(visitor, path, x);
  } else if constexpr (Pointer<type>) {
    if constexpr (MayBeDerived<target_of<type>>) warn_of_hidden_tensors<Visitor, target_of<type>>();
    if (x) walk(visitor, path, *x);
  } else if constexpr (Optional<type>) {
    if (x.has_value()) walk(visitor, path, *x);
  } else if constexpr (ReferenceWrapper<type>) {
    walk(visitor, path, x.get());
  } else if constexpr (OnlyItems<type>) {
    walk_range(visitor, path, x);
  } else if constexpr (HanaTuple<type>) {
    boost::hana::unpack(x, each);
  } else if constexpr (StandardTuple<type>) {
    std::apply(each, x);
  } else if constexpr (Variant<type>) {
    std::visit([&](auto& chosen) { walk(visitor, path, chosen); }, x);
  } else {
    walk_unnamed(visitor, path, x, {});
  }
}

}  // namespace berth::detail
