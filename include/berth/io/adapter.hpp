// LoRA adapters in PEFT's format.
#pragma once

#include <berth/base/detail/config.hpp>
#include <berth/io/safetensors.hpp>

#include <cmath>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace berth {

/// The settings of PEFT's `LoraConfig` that berth implements.
struct lora_options {
  std::int64_t rank = 16;
  double alpha = 16;
  double dropout = 0;
  /// Modules by their full name or its last parts, as in PEFT.
  std::vector<std::string> targets = all_projections();
  bool rank_stabilized = false;  ///< rsLoRA: divide alpha by the rank's square root
  /// Modules that are trained and saved whole, such as "embed_tokens" and "lm_head".
  std::vector<std::string> modules_to_save{};
  /// Where a model ties its head to the embedding, and either is in `modules_to_save`: both stay
  /// one weight. Otherwise each listed module trains a copy of its own, as in PEFT.
  bool ensure_weight_tying = false;
  /// Other ranks and alphas for the modules whose last parts match a regular expression. The first
  /// match counts.
  std::map<std::string, std::int64_t> rank_pattern{};
  std::map<std::string, double> alpha_pattern{};
  /// Whether the targets gate_proj, up_proj and down_proj also adapt experts, as PEFT has it for
  /// Qwen3-MoE. A decoder sets it as its family says.
  bool projections_cover_experts = true;

  BERTH_LAZY static std::vector<std::string> all_projections();

  float scale() const {
    return static_cast<float>(alpha /
                              (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank)));
  }

  BERTH_LAZY static bool matches(const std::string& target, const std::string& module);

  BERTH_LAZY bool covers(const std::string& module) const;
};

/// A folder with adapter_config.json and adapter_model.safetensors.
class peft_adapter {
 public:
  /// Throws a `file_error` for a damaged adapter, and for a setting that berth does not implement.
  BERTH_LAZY explicit peft_adapter(const std::filesystem::path& folder);

  std::filesystem::path folder() const { return file_.path().parent_path(); }

  /// How the base model was quantized while the adapter was trained: a format's name, "off", or
  /// empty if that is not recorded.
  BERTH_LAZY std::string base_quantization() const;

  const lora_options& options() const { return options_; }
  /// Those of a layer's experts end in "experts.gate_up_proj" and "experts.down_proj", even if
  /// the file has matrices for each expert.
  const std::vector<std::string>& modules() const { return modules_; }

  /// Throws unless the adapter has matrices for this module's weight: [out, in], or the
  /// [experts, out, in] of experts. The `rank` is by default what `options()` give the module.
  BERTH_LAZY void require_module(const std::string& module, const shape& weight,
                                 std::optional<std::int64_t> rank = {}) const;

  /// The module's A [rank, in] and B [out, rank].
  template <Device D>
  std::pair<tensor<float, D>, tensor<float, D>> load(const std::string& module) const {
    using detail::access;
    return {access::make<float, D>(load_matrix(detail::device_for<D>(), module, 'A')),
            access::make<float, D>(load_matrix(detail::device_for<D>(), module, 'B'))};
  }

  /// The model's tensors that the adapter replaces whole, such as "model.embed_tokens.weight" and
  /// "lm_head.weight", in alphabetical order. Those that `options().modules_to_save` does not cover
  /// stay frozen: PEFT also stores the embedding and the head of a model that was resized.
  BERTH_LAZY std::vector<std::string> saved_weights() const;

  BERTH_LAZY bool saves(const std::string& name) const { return saved_.contains(name); }
  shape shape_of(const std::string& name) const { return file_.shape_of(key_of(name)); }

  /// One of `saved_weights()`.
  template <Floating T, Device D>
  tensor<T, D> load_saved(const std::string& name) const {
    return file_.load<T, D>(key_of(name));
  }

  /// The keys of adapter_config.json that are set, and that PEFT 0.22 does not know. Both ignore
  /// them. They come from another tool, or from a later PEFT.
  const std::vector<std::string>& unknown_keys() const { return unknown_keys_; }

 private:
  friend detail::array load_erased(const peft_adapter& adapter, const std::string& name,
                                   detail::device& place, dtype type,
                                   const detail::region* part = nullptr) {
    return load_erased(adapter.file_, adapter.key_of(name), place, type, part);
  }

  BERTH_LAZY lora_options read_config(const std::filesystem::path& path);

  BERTH_LAZY void sort_key(const std::string& key);

  BERTH_LAZY void fuse_single_experts();

  BERTH_LAZY void name_experts();

  /// The file's keys for that matrix of a fused module, expert by expert.
  BERTH_LAZY std::vector<std::string> single_keys(const std::string& module, char matrix) const;

  BERTH_LAZY shape matrix_shape(const std::string& module, char matrix) const;

  BERTH_LAZY detail::array load_matrix(detail::device& place, const std::string& module,
                                       char matrix) const;

  BERTH_LAZY std::string matrix_key(const std::string& module, char matrix) const;

  BERTH_LAZY const std::string& key_of(const std::string& name) const;

  std::vector<std::string> unknown_keys_;
  std::map<std::string, std::string> saved_;  ///< from the model's name to the file's
  lora_options experts_;  ///< only its targets, which identify the experts' modules
  lora_options options_;
  safetensors_file file_;
  std::vector<std::string> modules_;
  std::map<std::string, std::int64_t> singles_;  ///< modules stored by expert, and their experts
};

namespace detail {

/// The key of matrix 'A' or 'B' of a module.
BERTH_LAZY std::string peft_key(std::string_view module, char matrix);

/// The key of a tensor that is saved whole, from the model's name such as "lm_head.weight". PEFT
/// needs one for each of `modules_to_save`, and under `ensure_weight_tying` for the head too.
BERTH_LAZY std::string peft_key(std::string_view tensor);

/// Convert between the two spellings of a vision-language model's names. transformers' modules and
/// peft's files use "model.language_model." and "model.visual.". The hub's checkpoints, and
/// adapters from before transformers 4.52, use "model." and "visual.".
BERTH_LAZY std::string hub_name(const std::string& name);
BERTH_LAZY std::string memory_name(const std::string& name);

/// peft adapts all experts of a layer as two modules, NAME.gate_up_proj and NAME.down_proj, where
/// NAME ends in "experts". This gives NAME for those, and nothing for any other module.
BERTH_LAZY std::string experts_of(const std::string& module);

/// Whether a target names that module of experts itself, and not just any `down_proj`.
BERTH_LAZY bool names_stack(const lora_options& options, const std::string& module);

/// The module's rank as a multiple of `options.rank`, or 0 if it is no target. It is 2 for the
/// experts' gate_up_proj if gate_proj and up_proj are targets. A router's target ends in ".weight".
BERTH_LAZY int rank_factor(const lora_options& options, const std::string& module);

/// The options with the rank and alpha of that module.
BERTH_LAZY lora_options options_of(lora_options options, const std::string& module);

/// The name of `module` in peft's keys, given `all` modules of the adapter.
BERTH_LAZY std::string stored_module(const std::string& module,
                                     const std::vector<std::string>& all);

/// The options for another rank, with alpha adjusted to keep the scale.
BERTH_LAZY lora_options with_rank(lora_options options, i64 rank);

/// In the metadata of adapter_model.safetensors, since PEFT warns of unknown keys in its config.
inline constexpr const char* base_quantization_key = "berth_base_quantization";

/// What an adapter records of the model that it was trained on. Only the name is required.
struct adapter_base {
  std::string name, revision{}, quantization{};
};

/// The text of adapter_config.json. PEFT has defaults for the rest.
BERTH_LAZY std::string lora_config_text(const lora_options& options,
                                        const std::vector<std::string>& modules,
                                        const adapter_base& base);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/io/detail/adapter.inl>
#endif
