// The mean squared error.
#pragma once

#include <berth/loss/options.hpp>
#include <berth/ops/reduce.hpp>

namespace berth {

/// (input - target)^2 in float, averaged over all elements unless `reduce` says otherwise. The two
/// must have one shape, since broadcasting a target is nearly always a mistake.
template <Floating T, Floating U, Device D>
tensor<float, D> mse_loss(const tensor<T, D>& input, const tensor<U, D>& target,
                          reduction reduce = reduction::mean) {
  detail::require(input.shape() == target.shape(), "mse_loss: the input has shape ", input.shape(),
                  " and the target ", target.shape(), "; call reshape or expand");
  const auto error = cast<float>(input) - target;
  auto squares = error * error;
  if (reduce == reduction::none) return squares;
  return reduce == reduction::sum ? sum(squares) : mean(squares);
}

template <Tensor A, Tensor B,
          class Fix = detail::advice_unless<
              Floating<detail::element_of<A>> && Floating<detail::element_of<B>>, A, B>>
void mse_loss(const A&, const B&, reduction = reduction::mean) = delete;

}  // namespace berth
