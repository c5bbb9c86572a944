// Finding the trainable tensors of a model.
#pragma once

#include <berth/nn/detail/parameter_finder.hpp>
#include <berth/nn/parameter.hpp>

#include <source_location>
#include <string>

namespace berth {

/// The trainable tensors in `model`, on whatever devices: a tensor, anything with a member
/// `parameters()`, or structs, containers, tuples, optionals, variants and pointers of them. A type
/// with tensors that it cannot reach does not compile. Names start with `prefix`. A tied tensor is
/// listed once. A model's own `parameters()` may call this on `*this`; `caller` tells that call
/// from others, and is not for you to give. Throws for a tensor that is computed from a trainable
/// one, as the result of `transfer` is: it would never be updated.
template <class Model>
parameter_list parameters(const Model& model, const std::string& prefix = {},
                          const std::source_location& caller = std::source_location::current()) {
  parameter_list found;
  detail::collect(found, prefix, model, caller);
  return found;
}

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/parameters.inl>
#endif
