// Running a model on a few tokens at a time.
#pragma once

#include <berth/nn/detail/adapter_cache.hpp>
#include <berth/nn/detail/layer_data.hpp>
#include <berth/tensor/autograd.hpp>

namespace berth {

/// While one exists, this thread records nothing, as under `no_grad`. And a linear layer that gets
/// only a few rows reads its weight once: a quantized one is not dequantized to memory first.
/// Adapters are converted to their layers' type once, and again only after they have changed; those
/// copies are freed with the scope.
class [[nodiscard]] decoding {
 public:
  [[nodiscard]] decoding() : on_(detail::few_rows_product(), &detail::multiply_few_rows) {}

 private:
  no_grad off_;
  detail::adapter_cache adapters_;
  detail::scoped_value<detail::rows_product*> on_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/decoding.inl>
#endif
