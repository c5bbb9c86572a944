// The blocks of a `llama` that sit on one device.
#pragma once

#include <berth/models/decoder.hpp>
#include <berth/models/llama_loader.hpp>
#include <berth/nn/recompute.hpp>

namespace berth {

template <class T, class D>
using llama_stage = decoder_stage<T, D>;

}  // namespace berth
