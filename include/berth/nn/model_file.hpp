// Loading and saving a model of your own, by the names of its members.
#pragma once

#include <berth/io/checkpoint.hpp>
#include <berth/nn/detail/model_slots.hpp>

namespace berth {

/// How a model's tensors are named in a checkpoint, and what `load_model` does with them.
struct model_file_options {
  /// Starts every path of members, as in `parameters(model, prefix)`.
  std::string prefix{};
  /// Turns such a path into the checkpoint's name.
  std::function<std::string(const std::string& path)> rename{};
  /// Whether a floating-point tensor that had no value is loaded as a trainable one.
  bool trainable = true;
  bool allow_missing = false;
  bool allow_unused = false;
};

/// The names that only one side has, as the checkpoint would spell them.
struct load_report {
  std::vector<std::string> missing;  ///< the model's, which are left as they were
  std::vector<std::string> unused;   ///< the checkpoint's
};

/// Reads each tensor of `model` straight onto its own device. One without a value takes the
/// checkpoint's shape. One with a value is overwritten, and stays trainable, frozen or tied.
/// Throws `file_error`, before it changes anything, for a shape that differs, and for missing or
/// unused names unless the options allow them.
template <class Model>
load_report load_model(Model& model, const checkpoint& source,
                       const model_file_options& options = {}) {
  return load_slots(detail::slots_of(model, options.prefix), source, options);
}

/// Writes every tensor of `model` that has a value, a tied one once, and `config`, as a folder that
/// `checkpoint` opens. Makes the folder if need be. Throws for a quantized weight. Waits.
template <class Model>
void save_model(const std::filesystem::path& folder, const Model& model,
                const nlohmann::json& config, const model_file_options& options = {}) {
  save_slots(folder, detail::slots_of(model, options.prefix), config, options);
}

namespace detail {

BERTH_LAZY load_report load_slots(const std::vector<model_slot>& slots, const checkpoint& source,
                                  const model_file_options& options);

BERTH_LAZY void save_slots(const std::filesystem::path& folder,
                           const std::vector<model_slot>& slots, const nlohmann::json& config,
                           const model_file_options& options);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/model_file.inl>
#endif
