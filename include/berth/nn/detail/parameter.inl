// Making and reading a parameter.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/nn/parameter.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth {

BERTH_OUT_OF_LINE parameter::parameter(std::string name, detail::variable data)
    : name_(std::move(name)), data_(std::move(data)) {
  detail::require(data_.origin && data_.origin->leaf, "parameter: ", name_,
                  " is not a leaf; make it with trainable(...), and move a model with "
                  "transfer_trainable");
}

BERTH_OUT_OF_LINE std::vector<float> parameter::read(const detail::array& x) {
  std::vector<float> out(static_cast<std::size_t>(x.elements()));
  detail::download(out.data(), detail::as_type(x, dtype::f32));
  return out;
}

}  // namespace berth
