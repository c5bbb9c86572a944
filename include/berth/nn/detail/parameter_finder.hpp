// The walk that lists the trainable tensors of a model. The plain functions are defined in
// parameters.inl.
#pragma once

#include <berth/nn/detail/layer_data.hpp>
#include <berth/nn/parameter.hpp>
#include <berth/ops/detail/walk.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/quant/weight.hpp>

#include <source_location>
#include <string>
#include <vector>

namespace berth::detail {

/// Those parameters of a list that are on one device.
struct device_parameters {
  device* place;
  std::vector<std::size_t> members;  ///< positions in the list
};

/// Lists `x` if it needs a gradient and is not listed yet. A tied weight is listed once.
BERTH_LAZY void list_leaf(parameter_list& found, const std::string& path, const variable& x);

/// Lists the parts of a sharded tensor under one name.
BERTH_LAZY void list_parts(parameter_list& found, const std::string& path,
                           const std::vector<variable>& parts, const shape& whole, int axis);

/// Gives a layer's members to `list_leaf`.
struct member_lister {
  parameter_list* found;
  const std::string* path;

  BERTH_LAZY void operator()(const char* member, const variable& x) const;
};

BERTH_LAZY void append(parameter_list& all, const parameter_list& more);

/// Lists `more` under `path`.
BERTH_LAZY void list_all(parameter_list& found, const std::string& path,
                         const parameter_list& more);

/// Scoped record of a call of a model's own `parameters()`, which may call berth's on that model.
class own_listing {
 public:
  BERTH_LAZY explicit own_listing(object_id model) : model_(model) {}

  /// The call that is under way for `model`, or null.
  BERTH_LAZY static own_listing* of(object_id model);

  BERTH_LAZY void record_call_from(const std::source_location& caller) {
    callers_.push_back(caller);
  }

  /// Whether the model's function called berth's from that place.
  BERTH_LAZY bool called_from(const std::source_location& caller) const;

 private:
  BERTH_SHARED static own_listing*& innermost() {
    thread_local own_listing* listing = nullptr;
    return listing;
  }

  object_id model_;
  std::vector<std::source_location> callers_;
  scoped_value<own_listing*> scope_{innermost(), this};
};

template <class X, class... Arguments>
constexpr bool is_among(type_list<Arguments...> /*arguments*/) {
  return OneOf<X, Arguments...>;
}

/// A function that `X` inherits knows nothing of the members that `X` adds.
template <class X>
constexpr content content_after_listing() {
  if constexpr (requires { declaring_class(&X::parameters); }) {
    using base = std::remove_pointer_t<decltype(declaring_class(&X::parameters))>;
    // A base that is empty, or has `X` as an argument, casts itself to `X`.
    if constexpr (std::is_empty_v<base> || is_among<X>(type_arguments<base>{}) ||
                  sizeof(X) < sizeof(base) + sizeof(void*)) {
      return content::host_data;
    } else if constexpr (element_count<X> > 0) {
      const int inherited =
          std::is_aggregate_v<base> ? elements_holding<content::tensors, base>() : 1;
      return elements_holding<content::tensors, X>() > inherited ? content::tensors
                                                                 : content::host_data;
    } else {
      return HidesNothing<X> ? content::host_data : content::unknown;
    }
  } else {
    return content::host_data;
  }
}

template <class X>
concept KnownLayer = requires(const X& x) { tensor_members<X>::each(x, member_lister{}); };

template <bool Late>
struct parameter_finder : walker {
  static constexpr bool defers_errors = Late;

  template <class X>
  static constexpr bool takes =
      Resident<X> || KnownLayer<X> || ListsParameters<X> || OneOf<X, parameter, parameter_list>;

  explicit parameter_finder(parameter_list& list, const std::source_location& from = {})
      : found(&list), caller(from) {}

  template <class X>
  void take(const std::string& path, const X& x) {
    if constexpr (Tensor<X>) {
      if constexpr (Floating<typename X::value_type>) list_leaf(*found, path, access::raw(x));
    } else if constexpr (KnownLayer<X>) {
      tensor_members<X>::each(x, member_lister{found, &path});
    } else if constexpr (ListsParameters<X>) {
      ask(path, x);
    } else if constexpr (std::is_same_v<X, parameter_list>) {
      list_all(*found, path, x);
    } else if constexpr (std::is_same_v<X, parameter>) {
      list_leaf(*found, path.empty() ? x.name() : path, access::of(x));
    } else if constexpr (requires { x.plain(); }) {
      if (x.has_value() && !x.is_quantized()) take(path, x.plain());
    } else if constexpr (is_sharded<X>) {
      if (x.has_value()) list_parts(*found, path, access::of(x).parts, x.shape(), x.axis());
    } else if constexpr (is_replicated<X>) {
      if (x.has_value()) list_leaf(*found, path, access::of(x).part(0));
    } else if constexpr (is_partial<X>) {
      static_assert(!is_partial<X>, "a partial sum is no parameter; call sum_on or replicate");
    }
  }

  /// Takes the model's own list, unless this call comes from the function that makes that list.
  template <class X>
  void ask(const std::string& path, const X& x) {
    if (own_listing* under_way = own_listing::of(id_of(x))) {
      under_way->record_call_from(caller);
      return list_members(path, x);
    }
    if constexpr (content_after_listing<X>() == content::tensors)
      refuse_hidden_tensors<parameter_finder, X>();
    else if constexpr (content_after_listing<X>() == content::unknown)
      warn_of_hidden_tensors<parameter_finder, X>();
    own_listing call(id_of(x));
    const auto& own = x.parameters();
    // Had that function called first, it would now rename or extend its own result a second time.
    if (inside.empty() && call.called_from(caller)) return list_members(path, x);
    for (const parameter& each : own)
      list_leaf(*found, member_path(path, each.name()), access::of(each));
  }

  /// Most models with their own function never get here, so theirs must compile whatever they hold.
  template <class X>
  void list_members(const std::string& path, const X& x) const {
    parameter_finder<true> members(*found);
    members.inside = inside;
    walk_into(members, path, x);
  }

  parameter_list* found;
  std::source_location caller;
};

template <class X>
void collect(parameter_list& found, const std::string& path, const X& x,
             const std::source_location& caller = {}) {
  parameter_finder<false> finder(found, caller);
  walk(finder, path, x);
}

}  // namespace berth::detail
