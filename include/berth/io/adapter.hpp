// LoRA adapters in PEFT's format.
#pragma once

#include <berth/io/detail/peft.hpp>
#include <berth/io/safetensors.hpp>

#include <cmath>

namespace berth {

/// The settings of PEFT's `LoraConfig` that berth implements.
struct lora_options {
  std::int64_t rank = 16;
  double alpha = 16;
  double dropout = 0;
  /// Modules by their full name or its last parts, as in PEFT.
  std::vector<std::string> targets = all_projections();
  bool rank_stabilized = false;  ///< divide by the rank's square root instead
  /// Modules that are trained and saved whole, such as "embed_tokens" and "lm_head".
  std::vector<std::string> modules_to_save{};

  static std::vector<std::string> all_projections();

  float scale() const {
    return static_cast<float>(alpha /
                              (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank)));
  }

  static bool matches(const std::string& target, const std::string& module);

  bool covers(const std::string& module) const;
};

/// A folder with adapter_config.json and adapter_model.safetensors.
class peft_adapter {
 public:
  /// Throws a `file_error` for a damaged adapter, and for a setting that berth does not implement.
  explicit peft_adapter(const std::filesystem::path& folder);

  const lora_options& options() const { return options_; }
  const std::vector<std::string>& modules() const { return modules_; }

  /// Throws unless the adapter has matrices for an [out, in] weight of this module.
  void require_module(const std::string& module, const shape& weight) const;

  /// The module's A [rank, in] and B [out, rank].
  template <Device D>
  std::pair<tensor<float, D>, tensor<float, D>> load(const std::string& module) const {
    return {file_.load<float, D>(detail::peft_key(module, 'A')),
            file_.load<float, D>(detail::peft_key(module, 'B'))};
  }

 private:
  lora_options options_;
  safetensors_file file_;
  std::vector<std::string> modules_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/io/detail/impl/adapter.hpp>
#endif
