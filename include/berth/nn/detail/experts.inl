// Experts by themselves, and as half of a block.
#pragma once

#include <berth/nn/detail/experts_node.hpp>
#include <berth/nn/detail/final_gemm.hpp>
#include <berth/nn/experts.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable experts_variable(const variable& x, const routing_data& routes,
                                            const experts_data& layers, i64 first, i64 all) {
  const array chosen = as_dense(routes.chosen);
  launch(chosen.place(), check_indices_kernel{.operation = "experts",
                                              .index = chosen.read(),
                                              .count = chosen.elements(),
                                              .available = all,
                                              .faults = chosen.place().faults(),
                                              .what = problem::index_outside});
  return experts_node::run(x, routes, layers, first, {}, false);
}

BERTH_OUT_OF_LINE routing_data routes_of(const variable& x, const mixture_data& layer) {
  const shape router = layer.router.weight.extents(), gate = layer.experts.gate.extents();
  require(router.rank() == 2 && gate.rank() == 3 && router[0] == gate[0],
          "experts: a router of shape ", router, " does not choose among experts of shape ", gate);
  return route_variable(linear_variable(x, layer.router, {}, nullptr), layer.active,
                        layer.renormalize);
}

BERTH_OUT_OF_LINE variable experts_half(const variable& x, const norm_data& norm,
                                        const mixture_data& layer, const std::vector<i64>& lengths,
                                        const array& loss_scale) {
  const variable normed = norm.weight ? rms_norm_variable(x, norm) : x;
  const routing_data routes = routes_of(normed, layer);
  const weight_data& router = layer.router.weight;
  return final_gemm::offer([&](bool only_graph) {
    return watched(experts_node::run(normed, routes, layer.experts, 0, x, only_graph), routes,
                   router.packed ? router.packed->codes : router.plain.value, lengths, loss_scale);
  });
}

}  // namespace berth::detail
