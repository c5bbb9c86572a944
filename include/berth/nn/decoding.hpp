// Running a model on a few tokens at a time.
#pragma once

#include <berth/nn/detail/decoding_state.hpp>
#include <berth/tensor/autograd.hpp>

namespace berth {

/// While one exists, this thread's passes decode. They record no graph, as under `no_grad`. A
/// linear layer that gets only a few rows reads its weight once, without dequantizing it to memory.
/// Adapters are converted to their layers' type once, and again only after they have changed; those
/// copies are freed with the scope.
class [[nodiscard]] decoding {
 public:
  BERTH_LAZY [[nodiscard]] decoding();

 private:
  no_grad off_;
  detail::decoding_state state_;
  detail::scoped_value<detail::decoding_state*> on_{detail::pass_context::current().decoding,
                                                    &state_};
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/decoding.inl>
#endif
