// The stage of a pipeline that calls a user's objective.
#pragma once

#include <berth/models/detail/decoder_core.hpp>
#include <berth/models/objective.hpp>

namespace berth::detail {

/// The head is on `D`, and the result goes to `Home`.
template <class T, class D, class Home, class Objective>
struct objective_step {
  std::shared_ptr<const decoder_core> core;
  Objective objective;
  double cost = core->head_cost();

  template <class Batch>
  tensor<float, Home> operator()(const tensor<T, D>& x, const Batch& batch) const {
    const output_head<T, D> head{access::typed<weight<T, D>>(core->head),
                                 core->family->config().logit_softcap};
    return transfer<Home>(
        objective(access::make<T, D>(core->final_norm(access::of(x))), head, batch));
  }
};

/// For an objective of `llama`, whose head is a plain `weight`.
template <class Objective>
struct with_plain_head {
  Objective objective;

  template <class Hidden, class Head, class Batch>
  auto operator()(const Hidden& hidden, const Head& head, const Batch& batch) const {
    return objective(hidden, head.matrix, batch);
  }
};

/// A `token_batch<D>`, or a struct with one as its member `tokens`.
template <class Batch, class D>
concept TokensOn =
    std::derived_from<std::remove_cvref_t<decltype(tokens_in(std::declval<const Batch&>()))>,
                      token_batch<D>>;

}  // namespace berth::detail
