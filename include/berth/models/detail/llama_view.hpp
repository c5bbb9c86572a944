// Between `llama_config` and the family's own configuration.
#pragma once

#include <berth/models/decoder_weights.hpp>
#include <berth/models/families/llama.hpp>

namespace berth {

struct llama_config;

namespace detail {

llama_config flattened(const llama_family::config& config);

}  // namespace detail
}  // namespace berth
