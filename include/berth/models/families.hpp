// The built-in families and the registered ones, for a program that picks one by config.json.
#pragma once

#include <berth/models/decoder.hpp>
#include <berth/models/families/gemma2.hpp>
#include <berth/models/families/gemma3.hpp>
#include <berth/models/families/gemma4.hpp>
#include <berth/models/families/gpt_oss.hpp>
#include <berth/models/families/granite.hpp>
#include <berth/models/families/llama.hpp>
#include <berth/models/families/mistral.hpp>
#include <berth/models/families/mistral3.hpp>
#include <berth/models/families/phi3.hpp>
#include <berth/models/families/qwen2_5_vl.hpp>
#include <berth/models/families/qwen3_5.hpp>
#include <berth/models/families/qwen3_moe.hpp>
#include <berth/models/families/smollm3.hpp>

namespace berth {

/// Whichever built-in or registered family has the `model_type` of config.json.
struct any_family {
  using config = decoder_config;
};

namespace detail {

BERTH_LAZY void register_families(const family_list& families);

/// Out of line, so that the built-in families' blocks are compiled once, in the prebuilt library.
BERTH_LAZY void add_families(family_list& list, std::type_identity<any_family> family);

}  // namespace detail

/// Adds `Family` to `any_family`, in preference to a built-in family of the same `model_type`.
/// Returns true, so that it can initialise a global of a source file that is linked into a program.
/// It is not thread-safe.
template <class Family>
bool register_family() {
  detail::register_families(detail::entries_of<Family>());
  return true;
}

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/families.inl>
#endif
