// The built-in families, for a program that learns which one it needs from config.json.
#pragma once

#include <berth/models/decoder.hpp>
#include <berth/models/families/gemma2.hpp>
#include <berth/models/families/gemma3.hpp>
#include <berth/models/families/llama.hpp>
#include <berth/models/families/mistral.hpp>
#include <berth/models/families/phi3.hpp>
#include <berth/models/families/qwen2_5_vl.hpp>
#include <berth/models/families/qwen3_moe.hpp>

namespace berth {

/// To add your own, use `one_of<any_family, yours>`.
using any_family = one_of<llama_family, mistral, gemma2, gemma3, phi3, qwen3_moe, qwen2_5_vl>;

}  // namespace berth
