// The list of families behind `any_family`.
#pragma once

#include <berth/models/families.hpp>

namespace berth::detail {

BERTH_SHARED inline family_list& registered_families() {
  static family_list list;
  return list;
}

BERTH_OUT_OF_LINE void register_families(const family_list& families) {
  family_list& all = registered_families();
  all.insert(all.begin(), families.begin(), families.end());
}

BERTH_OUT_OF_LINE void add_families(family_list& list, std::type_identity<any_family> /*family*/) {
  using built_in = one_of<llama_family, mistral, mistral3, gemma2, gemma3, gemma4, phi3, granite,
                          smollm3, qwen3_moe, qwen2_5_vl, qwen3_5, gpt_oss>;
  list.insert(list.end(), registered_families().begin(), registered_families().end());
  add_families(list, std::type_identity<built_in>{});
}

}  // namespace berth::detail
