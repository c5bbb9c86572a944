// Layers with their element types and devices erased, and how typed layers list their members.
#pragma once

#include <berth/ops/transfer.hpp>
#include <berth/quant/weight.hpp>

#include <map>
#include <vector>

namespace berth::detail {

using node_inputs = std::vector<std::shared_ptr<node>>;

/// What one call of a layer hands down to its parts.
struct layer_pass {
  array dropout_keys{};  ///< one for each token; without them no adapter drops out
  pass_context context = pass_context::current();
};

struct adapter_data {
  variable a{}, b{};  ///< absent if the layer has no adapter
  float scale = 0, dropout = 0;
  u64 seed = 0;
};

template <class Adapter>
adapter_data erase_adapter(const std::optional<Adapter>& own) {
  if (!own) return {};
  return {access::of(own->a), access::of(own->b), own->scale, own->dropout, own->seed};
}

struct linear_data {
  weight_data weight;
  variable bias;
  adapter_data adapter;
};

/// Linear layers that read the same input, such as q, k and v. Their outputs lie side by side.
using layer_group = std::vector<linear_data>;

/// Zeros after the outputs of each layer of a group, or after the inputs of a single layer.
struct zero_padding {
  i64 outputs = 0, inputs = 0;

  bool operator==(const zero_padding&) const = default;
};

/// The zeros that make a gated MLP of this width fast on `place`.
inline i64 width_padding(const device& place, i64 width) {
  return round_up(width, place.tuning().width_multiple) - width;
}

struct norm_data {
  variable weight{};  ///< absent if there is no norm
  float epsilon = 0, offset = 0;
};

template <class Norm>
norm_data erase_norm(const Norm& norm, float offset) {
  return {access::raw(norm.weight), norm.epsilon, offset};
}

/// All of a `residual_sublayer` but its mixer.
struct sublayer_data {
  norm_data norm;
  layer_group inner{};
  std::optional<linear_data> outer{};
  norm_data output_norm{};
  float multiplier = 1;
  layer_pass pass{};

  bool adds_plainly() const { return !output_norm.weight && multiplier == 1; }
};

template <class Sublayer, class Context>
sublayer_data erase_sublayer(const Sublayer& layers, const Context& context, float multiplier = 1) {
  sublayer_data data{
      .norm = {access::of(layers.norm.weight), layers.norm.epsilon, layers.norm_offset},
      .output_norm = erase_norm(layers.output_norm, layers.norm_offset),
      .multiplier = multiplier,
      .pass = {access::raw(context.dropout_keys).value}};
  for (const auto& layer : layers.inputs) data.inner.push_back(access::of(layer));
  if (layers.output.weight.has_value()) data.outer = access::of(layers.output);
  return data;
}

struct routing_data {
  array chosen;
  variable weights, probabilities;
};

/// A checkpoint's name for one matrix of one expert.
inline std::string expert_tensor(const std::string& experts, i64 index, const char* matrix) {
  return text(experts, ".", index, ".", matrix, ".weight");
}

/// What the routers report to a `router_watch`. A recomputed part shares it, and may outlive that.
struct router_tally : std::enable_shared_from_this<router_tally> {
  struct layer {
    array sums;  ///< [figures, experts], as `balance_kernel` has them
    i64 tokens = 0;
  };

  float loss_weight = 0;
  std::map<u64, layer> layers;  ///< by the age of the router's weight
};

/// A shortcut through Hana's reflection, which is most of what a further tag costs to compile. A
/// specialisation has `each(layer, visit)`, which calls `visit(name, variable)` for each tensor.
template <class Layer>
struct tensor_members {};

template <auto Member>
struct member_getter {
  template <class X>
  constexpr decltype(auto) operator()(X&& x) const {
    return (std::forward<X>(x).*Member);
  }
};

}  // namespace berth::detail

// An entry of the tuple that `hana_accessors_impl::apply()` returns; list the members in order.
// BOOST_HANA_DEFINE_STRUCT cannot give a member a default value.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#define BERTH_LISTED_MEMBER(type, name) \
  boost::hana::make_pair(BOOST_HANA_STRING(#name), detail::member_getter<&type::name>{})
// NOLINTEND(bugprone-macro-parentheses)
