// The nodes of a router, and the report of a `router_watch`.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/kernels/routing.hpp>
#include <berth/detail/backend/reduce.hpp>
#include <berth/nn/routing.hpp>
#include <berth/tensor/detail/graph.hpp>

#include <numeric>

namespace berth {
namespace detail {

struct route_backward {
  routing_sizes size;
  saved probabilities, chosen, weights;  ///< the last two only for the gradient of the weights

  BERTH_LAZY void operator()(const array& gradient, gradient_sink& inputs) const {
    const array upstream = as_dense(gradient);
    array d_logits = allocate_like(*probabilities);
    launch(upstream.place(),
           route_backward_kernel{size, (*probabilities).read().as<float>(),
                                 (*chosen).read().as<int>(), (*weights).read().as<float>(),
                                 upstream.read().as<float>(), d_logits.write().as<float>()});
    inputs.add(0, std::move(d_logits));
  }
};

BERTH_OUT_OF_LINE routing_data route_variable(const variable& logits, i64 active,
                                              bool renormalize) {
  const shape& extents = logits.value.extents;
  require(extents.rank() == 2, "route: the logits have shape ", extents, ", not [tokens, experts]");
  require(active >= 1 && active <= extents[1], "route: a token cannot have ", active, " of ",
          extents[1], " experts");
  device& place = logits.value.place();
  const routing_sizes size{extents[0], extents[1], active, renormalize};
  const array rows = as_rows(logits.value);
  const array probabilities = allocate(place, dtype::f32, extents);
  const array chosen = allocate(place, dtype::i32, {size.tokens, active});
  const array weights = allocate(place, dtype::f32, chosen.extents);
  launch(place, route_kernel{size, rows.read_rows(), probabilities.write().as<float>(),
                             chosen.write().as<int>(), weights.write().as<float>()});
  return {
      chosen,
      record("route", weights, {logits.origin},
             route_backward{size, probabilities, chosen, weights}),
      record("route", probabilities, {logits.origin}, route_backward{size, probabilities, {}, {}})};
}

BERTH_OUT_OF_LINE balance_data balance_of(const variable& routed, const array& choices,
                                          const std::vector<i64>& lengths, float factor) {
  const array probabilities = as_dense(routed.value), chosen = as_dense(choices);
  require(probabilities.rank() == 2 && chosen.rank() == 2 &&
              chosen.extents[0] == probabilities.extents[0],
          "balance_loss: the chosen experts have shape ", chosen.extents, " and the probabilities ",
          probabilities.extents, ", not [tokens, active] and [tokens, experts]");
  const routing_sizes size{chosen.extents[0], probabilities.extents[1], chosen.extents[1], false};
  std::vector<i64> starts{0};
  for (const i64 length : lengths.empty() ? std::vector{size.tokens} : lengths) {
    require(length >= 0 && length <= size.tokens, "balance_loss: a sequence has the length ",
            length);
    starts.push_back(starts.back() + length);
  }
  require(starts.back() == size.tokens, "balance_loss: the lengths add up to ", starts.back(),
          ", but there are ", size.tokens, " tokens");
  device& place = chosen.place();
  const i64 count = std::ssize(starts) - 1;
  const array on_device = upload(place, dtype::i64, {count + 1}, starts.data());
  const array by_sequence =
      allocate(place, dtype::f32, {count, i64{balance_kernel::figures}, size.experts});
  const array slopes = routed.tracked() ? allocate_like(probabilities) : array{};
  launch(place, balance_kernel{size, count, on_device.read().as<i64>(), chosen.read().as<int>(),
                               probabilities.read().as<float>(), by_sequence.write().as<float>(),
                               slopes.write().as<float>()});
  const array sums = sum_to(by_sequence, axes(by_sequence.extents, 1, 3));
  const array loss = sum_to(sliced(sums, 0, balance_kernel::of_loss, 1), {});
  return {record("balance_loss", map(formula::multiply, loss, factor), {routed.origin},
                 [slopes, factor](const array& gradient, gradient_sink& inputs) {
                   map_into(slopes, formula::multiply, slopes,
                            map(formula::multiply, gradient, factor));
                   inputs.add(0, slopes);
                 }),
          sums};
}

BERTH_OUT_OF_LINE variable with_router_loss(variable y, const routing_data& routes,
                                            const weight_data& router,
                                            const std::vector<i64>& lengths,
                                            const array& loss_scale) {
  const pass_context& pass = pass_context::current();
  router_tally* tally = pass.routers;
  if (tally == nullptr) return y;
  const bool counts =
      pass.run == checkpoint_run::first || (pass.run == checkpoint_run::none && recording());
  const bool learns = tally->loss_weight != 0 && routes.probabilities.tracked();
  if (!counts && !learns) return y;
  const balance_data found =
      balance_of(learns ? routes.probabilities : variable(routes.probabilities.value),
                 routes.chosen, lengths, tally->loss_weight);
  if (counts) {
    const array& stored = router.packed ? router.packed->codes : router.plain.value;
    router_tally::layer& own = tally->layers[stored.memory->serial()];
    own.sums = own.sums ? map(formula::add, own.sums, found.sums) : found.sums;
    own.tokens += routes.chosen.extents[0];
  }
  if (!learns) return y;
  return record("router loss", y.value, {y.origin, found.loss.origin},
                [scale = saved(loss_scale)](array gradient, gradient_sink& inputs) {
                  inputs.add(1, *scale ? copied(reshaped(*scale, {}), dtype::f32)
                                       : filled(gradient.place(), dtype::f32, {}, 1.0F));
                  inputs.add(0, std::move(gradient));
                });
}

}  // namespace detail

BERTH_OUT_OF_LINE router_report
router_watch::report(const std::function<void(std::vector<float>&)>& sum) const {
  using namespace detail;
  // A rank that has run no layer learns their number and sizes from the others.
  const auto agreed = [&](std::vector<float> own) {
    own.push_back(tally_->layers.empty() ? 0 : 1);
    if (sum) sum(own);
    std::vector<std::size_t> means;
    for (std::size_t i = 0; i + 1 < own.size(); ++i)
      means.push_back(static_cast<std::size_t>(own[i] / larger(own.back(), 1.0F)));
    return means;
  };
  std::vector<float> sizes, numbers;
  for (const auto& [age, layer] : tally_->layers) {
    sizes.push_back(static_cast<float>(layer.sums.extents[1]));
    numbers.push_back(static_cast<float>(layer.tokens));
    const std::size_t first = numbers.size();
    numbers.resize(first + static_cast<std::size_t>(layer.sums.elements()));
    download(numbers.data() + first, layer.sums);
  }
  sizes.resize(agreed({static_cast<float>(sizes.size())})[0]);
  const std::vector<std::size_t> widths = agreed(sizes);
  numbers.resize(widths.size() +
                 balance_kernel::figures * std::reduce(widths.begin(), widths.end()));
  if (widths.empty()) return {};
  if (sum) sum(numbers);

  router_report out;
  std::vector<double> chose(widths[0]), likely(widths[0]);
  double all_tokens = 0;
  for (const float* next = numbers.data(); const std::size_t experts : widths) {
    const double tokens = larger(*next++, 1.0F);
    std::vector<i64>& counts = out.tokens.emplace_back();
    for (std::size_t e = 0; e < experts; ++e) {
      const auto figure = [&](std::size_t which) { return next[which * experts + e]; };
      counts.push_back(static_cast<i64>(figure(balance_kernel::of_tokens)));
      out.loss += figure(balance_kernel::of_loss) / tokens / static_cast<double>(widths.size());
      chose[e % widths[0]] += figure(balance_kernel::of_tokens);
      likely[e % widths[0]] += figure(balance_kernel::of_probability);
    }
    all_tokens += tokens;
    next += balance_kernel::figures * experts;
  }
  if (std::ranges::min(widths) == std::ranges::max(widths)) {
    out.pooled_loss = static_cast<double>(widths[0]) / (all_tokens * all_tokens) *
                      std::inner_product(chose.begin(), chose.end(), likely.begin(), 0.0);
  }
  return out;
}

}  // namespace berth
