// The places in a model where a tensor is, or could be loaded, with their types erased.
#pragma once

#include <berth/io/detail/json_fwd.hpp>
#include <berth/nn/conv.hpp>
#include <berth/nn/linear.hpp>
#include <berth/nn/parameters.hpp>

namespace berth {

namespace detail {

/// What a slot has besides, if its tensor is sharded or replicated. The slot itself has the first
/// part.
struct distributed_slot {
  std::vector<device& (*)()> places;
  std::optional<int> axis;  ///< none if it is replicated
  std::vector<weight_data> parts{};
  shape whole{};
  std::function<std::vector<i64>()> wanted_sizes{};  ///< optional; asked just before it is read
  /// `parts` are new, and are to be made trainable or not.
  void (*assign)(void* member, const std::vector<weight_data>& parts, int axis,
                 bool trainable) = nullptr;
};

/// parallel/ defines it, with `static distributed_slot of(const X&)`.
template <class X>
struct distributed_slot_rule;

struct model_slot {
  std::string path;
  device& (*place)() = nullptr;  ///< of a slot without a value
  dtype type = dtype::f32;
  weight_data held;
  bool takes_plain = true, takes_packed = false;
  bool optional = false;  ///< without a value, it is not missing from a checkpoint that lacks it
  void* member = nullptr;
  void (*assign)(void* member, weight_data&& data) = nullptr;  ///< null if the member is const
  std::optional<distributed_slot> distributed;

  shape extents() const { return distributed ? distributed->whole : held.extents(); }
};

/// A layer whose bias is optional.
template <class X>
inline constexpr bool is_linear = false;
template <class T, class D>
inline constexpr bool is_linear<linear<T, D>> = true;
template <class T, class D>
inline constexpr bool is_linear<convolution<T, D>> = true;

template <class X>
concept ShardedLinear = is_sharded<decltype(X::weight)> && requires { X::weight_axis; };

template <class X>
void assign_erased(void* member, weight_data&& data) {
  X& x = *static_cast<X*>(member);
  if constexpr (Tensor<X>)
    x = access::make<typename X::value_type, typename X::device_type>(std::move(data.plain));
  else if constexpr (requires { x.plain(); })
    x = access::typed<X>(std::move(data));
  else
    x = access::typed<X>(std::move(data.packed));
}

struct slot_finder : walker {
  static constexpr bool needs_names = true;

  template <class X>
  static constexpr bool takes =
      Resident<X> || is_linear<X> || ShardedLinear<X> || OneOf<X, parameter, parameter_list>;

  /// A `generation_state` is no part of a model's file.
  template <class X>
    requires Resident<std::remove_cv_t<X>> && requires(X x) { x.keep({}); }
  void take(const std::string& /*path*/, X& /*cache*/) {}

  template <class X>
    requires Resident<std::remove_cv_t<X>> && Distributed<std::remove_cv_t<X>>
  void take(const std::string& path, X& x) {
    model_slot& slot = found.emplace_back();
    slot.path = path;
    slot.type = dtype_of<typename X::value_type>;
    slot.takes_packed = requires { x.plain(); };
    slot.distributed = distributed_slot_rule<std::remove_cv_t<X>>::of(x);
    if (x.has_value()) slot.held = slot.distributed->parts[0];
    if constexpr (!std::is_const_v<X>) slot.member = &x;
  }

  template <class X>
    requires ShardedLinear<std::remove_cv_t<X>>
  void take(const std::string& path, X& layer) {
    take(member_path(path, "weight"), layer.weight);
    if (!layer.weight.has_value()) found.back().distributed->axis = X::weight_axis;
    take(member_path(path, "bias"), layer.bias);
    found.back().optional = true;
    if (!found.back().distributed) return;
    found.back().distributed->wanted_sizes = [&layer] {
      return layer.weight.has_value() ? layer.weight.sizes() : std::vector<i64>{};
    };
  }

  template <class X>
    requires Resident<std::remove_cv_t<X>>
  void take(const std::string& path, X& x) {
    model_slot& slot = found.emplace_back();
    slot.path = path;
    slot.place = &device_for<typename X::device_type>;
    if constexpr (Tensor<X>) {
      slot.type = dtype_of<typename X::value_type>;
      slot.held.plain = access::raw(x);
    } else if constexpr (requires { x.plain(); }) {
      slot.type = dtype_of<typename X::value_type>;
      slot.takes_packed = true;
      if (x.has_value()) slot.held = access::of(x);
    } else {
      slot.takes_plain = false;
      slot.takes_packed = true;
      if (x.has_value()) slot.held.packed = access::of(x);
    }
    if constexpr (!std::is_const_v<X>) {
      slot.member = &x;
      slot.assign = &assign_erased<X>;
    }
  }

  template <class X>
    requires is_linear<std::remove_cv_t<X>>
  void take(const std::string& path, X& layer) {
    take(member_path(path, "weight"), layer.weight);
    take(member_path(path, "bias"), layer.bias);
    found.back().optional = true;
    if constexpr (requires { layer.adapter; })
      walk(*this, member_path(path, "adapter"), layer.adapter);
  }

  BERTH_LAZY void take(const std::string& path, const parameter& x) {
    model_slot& slot = found.emplace_back();
    slot.path = path;
    slot.held.plain = access::of(x);
    slot.type = slot.held.plain.value.type;
  }

  void take(const std::string& path, const parameter_list& list) {
    for (const parameter& each : list) take(member_path(path, each.name()), each);
  }

  std::vector<model_slot> found;
};

template <class Model>
std::vector<model_slot> slots_of(Model& model, const std::string& prefix) {
  slot_finder finder;
  walk(finder, prefix, model);
  return std::move(finder.found);
}

}  // namespace detail
}  // namespace berth
