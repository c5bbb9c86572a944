// Clipping, with the device erased.
#pragma once

#include <berth/nn/parameters.hpp>

namespace berth::detail {

array clip_gradients(device& home, const parameter_list& parameters, float max_norm,
                     const array& scale);

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/optim/detail/clip.inl>
#endif
