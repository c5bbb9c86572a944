// Routers and experts with their types erased. The functions are defined in routing.inl and
// experts.inl.
#pragma once

#include <berth/nn/detail/layer_data.hpp>

#include <map>

namespace berth::detail {

/// What the routers report to a `router_watch`. A recomputed part shares it, as it may outlive
/// that.
struct router_tally : std::enable_shared_from_this<router_tally> {
  struct layer {
    array sums;  ///< [figures, experts], as `balance_kernel` has them
    i64 tokens = 0;
  };

  explicit router_tally(float weight) : loss_weight(weight) {}

  float loss_weight;
  std::map<u64, layer> layers;  ///< by the age of the router's weight
};

struct routing_data {
  array chosen;
  variable weights, probabilities;
};

routing_data route_variable(const variable& logits, i64 active, bool renormalize);

struct balance_data {
  variable loss;  ///< of each row times its length, summed, and times the `factor`
  array sums;     ///< [figures, experts], as `balance_kernel` has them
};

/// Without `lengths`, all tokens are one row.
balance_data balance_of(const routing_data& routes, const std::vector<i64>& lengths, float factor);

/// Tells any `router_watch` of this router. Returns `y`, whose backward pass then also starts that
/// of the auxiliary loss, if the watch asks for it. The `loss_scale` is optional.
variable watched(variable y, const routing_data& routes, const array& router,
                 const std::vector<i64>& lengths, const array& loss_scale);

struct experts_data {
  weight_data gate, up, down;
  adapter_data gate_up_adapter, down_adapter;
  std::size_t scratch_bytes = 0;
};

/// The share of those experts, which are the ones from `first` on among `all`.
variable experts_variable(const variable& x, const routing_data& routes, const experts_data& layers,
                          i64 first, i64 all);

/// The name that a checkpoint has for one matrix of one expert.
inline std::string expert_tensor(const std::string& experts, i64 index, const char* matrix) {
  return text(experts, ".", index, ".", matrix, ".weight");
}

struct mixture_data {
  linear_data router;
  experts_data experts;
  i64 active;
  bool renormalize;
};

routing_data routes_of(const variable& x, const mixture_data& layer);

variable experts_half(const variable& x, const norm_data& norm, const mixture_data& layer,
                      const std::vector<i64>& lengths, const array& loss_scale);

template <class Adapter>
adapter_data erase_adapter(const std::optional<Adapter>& own) {
  if (!own) return {};
  return {access::of(own->a), access::of(own->b), own->scale, own->dropout, own->seed};
}

}  // namespace berth::detail
