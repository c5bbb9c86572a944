// Dropout whose mask is a function of a seed, so that it is never stored and always repeats.
#pragma once

#include <berth/backend/kernels/layers.hpp>
#include <berth/tensor/tensor.hpp>

namespace berth {
namespace detail {

struct dropout_mask {
  float probability = 0;
  u64 seed = 0;
  array keys{};  ///< one a row; optional

  array operator()(const array& given) const {
    if (probability == 0) return given;
    require(probability > 0 && probability < 1, "dropout: the probability ", probability,
            " is not at least 0 and below 1");
    const grid size{leading(given.extents).elements(), given.rank() == 0 ? 1 : given.extents[-1],
                    4};
    require(!keys || keys.elements() == size.rows, "dropout: keys of shape ", keys.extents,
            " do not fit the rows of ", given.extents);
    const array x = as_dense(given);
    const array rows = as_dense(keys);
    array y = allocate_like(x);
    launch(x.place(),
           dropout_kernel{{}, x.read(), y.write(), rows.read(), seed, probability, size});
    return y;
  }
};

}  // namespace detail

/// Zeroes each element with the given probability, and scales the others to keep the mean.
template <Floating T, Device D>
tensor<T, D> dropout(const tensor<T, D>& x, float probability, std::uint64_t seed) {
  using namespace detail;
  const dropout_mask mask{probability, seed};
  return access::make<T, D>(record(
      "dropout", mask(access::of(x).value), {access::of(x).origin},
      [mask](const array& gradient, gradient_sink& inputs) { inputs.add(0, mask(gradient)); }));
}

}  // namespace berth
