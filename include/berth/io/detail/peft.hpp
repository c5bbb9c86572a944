// PEFT's names and files, for the code that saves an adapter. io/adapter.hpp defines these.
#pragma once

#include <berth/base/detail/config.hpp>

#include <string>
#include <string_view>
#include <vector>

namespace berth {

struct lora_options;

namespace detail {

/// The key of matrix 'A' or 'B' of a module.
std::string peft_key(std::string_view module, char matrix);

/// The key of a tensor that is saved whole, from the model's name such as "lm_head.weight". PEFT
/// needs one for each of `modules_to_save`, and under `ensure_weight_tying` for the head too.
std::string peft_key(std::string_view tensor);

/// In a model with a tower, transformers has "model.language_model." and "model.visual." in memory,
/// and so have peft's files. The hub's checkpoints, and adapters from before transformers 4.52,
/// have "model." and "visual.". These two give a name in either spelling.
std::string hub_name(const std::string& name);
std::string memory_name(const std::string& name);

/// peft adapts all experts of a layer as two modules, NAME.gate_up_proj and NAME.down_proj, where
/// NAME ends in "experts". This gives NAME for those, and nothing for any other module.
std::string experts_of(const std::string& module);

/// 0 if the targets do not cover the module, and otherwise its rank over that of the options. That
/// is 2 for the experts' gate_up_proj if gate_proj and up_proj are targets.
int rank_factor(const lora_options& options, const std::string& module);

/// The options with the rank and alpha of that module.
lora_options options_of(lora_options options, const std::string& module);

/// What peft's keys call a module of an adapter that has all these.
std::string stored_module(const std::string& module, const std::vector<std::string>& all);

/// The same scale, stated for matrices of this rank.
lora_options with_rank(lora_options options, i64 rank);

/// In the metadata of adapter_model.safetensors, since PEFT warns of unknown keys in its config.
inline constexpr const char* base_quantization_key = "berth_base_quantization";

/// What an adapter records of the model that it was trained on. Only the name is required.
struct adapter_base {
  std::string name, revision{}, quantization{};
};

/// The text of adapter_config.json. PEFT has defaults for the rest.
std::string lora_config_text(const lora_options& options, const std::vector<std::string>& modules,
                             const adapter_base& base);

}  // namespace detail
}  // namespace berth
