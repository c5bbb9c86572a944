// The options of a `llama`.
#pragma once

#include <berth/models/llama_block.hpp>
#include <berth/models/llama_weights.hpp>

namespace berth {

using llama_options = decoder_options;

}  // namespace berth
