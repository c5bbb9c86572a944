// PEFT's names and files, for the code that saves an adapter. io/adapter.hpp defines these.
#pragma once

#include <berth/base/detail/config.hpp>

#include <string>
#include <string_view>

namespace berth {

struct lora_options;

namespace detail {

/// The key of matrix 'A' or 'B' of a module.
std::string peft_key(std::string_view module, char matrix);

/// The key of a tensor that is saved whole, from the model's name such as "lm_head.weight". PEFT
/// needs one for each of `modules_to_save`, and under `ensure_weight_tying` for the head too.
std::string peft_key(std::string_view tensor);

/// The same scale, stated for matrices of this rank.
lora_options with_rank(lora_options options, i64 rank);

/// The text of adapter_config.json. PEFT has defaults for the rest.
std::string lora_config_text(const lora_options& options, const std::string& base_model);

}  // namespace detail
}  // namespace berth
