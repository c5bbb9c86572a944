// Trading time for memory: running part of a model again in the backward pass.
#pragma once

#include <berth/nn/linear.hpp>

namespace berth {
namespace detail {

[[gnu::noinline]] inline variable recomputed(const std::function<variable(const variable&)>& part,
                                             const variable& x) {
  if (!recording()) return part(x);
  std::vector<leaf_use> uses;
  const array y = [&] {
    const auto restore = [](std::vector<leaf_use>*) { deferred_uses() = nullptr; };
    const std::unique_ptr<std::vector<leaf_use>, decltype(restore)> noting(deferred_uses() = &uses,
                                                                           restore);
    const recording_scope off(false);
    return part(x).value;
  }();
  // The part's own parameters need a backward pass even if its input does not.
  auto origin = std::make_shared<node>("recompute", y);
  origin->inputs = {x.origin};
  note_uses(uses, origin->inputs);
  origin->uses = std::move(uses);
  origin->backward = [part, kept = saved(x.value), adapted = adapters_on()](array gradient,
                                                                            gradient_sink& inputs) {
    const variable start = inputs.wants(0) ? make_leaf(*kept) : variable(*kept);
    std::shared_ptr<node> end;
    {
      const recording_scope on(true);
      std::optional<without_adapters> plain;
      if (!adapted) plain.emplace();
      end = part(start).origin;
    }
    array arrived = end ? propagate(end, std::move(gradient), start.origin.get()) : array{};
    if (arrived) inputs.add(0, std::move(arrived));
  };
  return {y, std::move(origin)};
}

}  // namespace detail

/// Returns `part(x)` but keeps only `x` for backward, which calls `part` again. `part` must give
/// the same result then, and any other tensor that it differentiates must be a leaf.
template <class Part, Floating T, Device D>
  requires std::invocable<const Part&, const tensor<T, D>&>
auto recompute(Part part, const tensor<T, D>& x) {
  using detail::access;
  using result = std::invoke_result_t<const Part&, const tensor<T, D>&>;
  return access::make<typename result::value_type, typename result::device_type>(detail::recomputed(
      [part = std::move(part)](const detail::variable& input) {
        return access::take(part(access::make<T, D>(input)));
      },
      access::of(x)));
}

template <class Part, class X, class Fix = detail::advice<X, Part>>
void recompute(const Part&, const X&) = delete;

}  // namespace berth
