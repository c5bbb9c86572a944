// Where a Llama's weights come from: a checkpoint, or a seed.
#pragma once

#include <berth/io/checkpoint.hpp>
#include <berth/models/llama_config.hpp>
#include <berth/tensor/create.hpp>

namespace berth {
namespace detail {

/// A seed of its own for each name, the same on every machine.
u64 seed_for(u64 seed, std::string_view name);

}  // namespace detail

/// A model's configuration and its tensors by name. Each tensor is read, or drawn, when it is
/// loaded.
class llama_weights {
 public:
  /// Throws a `file_error` unless the checkpoint has exactly the tensors that its configuration
  /// implies.
  llama_weights(checkpoint source);

  /// Random weights, as transformers initialises them, for the model of this config.json.
  llama_weights(nlohmann::json config, std::uint64_t seed,
                std::optional<quant_format> quantize = {});

  const llama_config& config() const { return config_; }
  const nlohmann::json& config_json() const { return *json_; }

  /// Nothing for random weights.
  const std::optional<checkpoint>& source() const { return source_; }

  bool contains(const std::string& name) const;
  const shape& shape_of(const std::string& name) const;

  bool is_quantized(const std::string& name) const;

  /// What `load_weight` with elements of `type` will occupy.
  std::size_t bytes_on_device(const std::string& name, dtype type) const;

  template <Floating T, Device D>
  [[gnu::noinline]] tensor<T, D> load(const std::string& name) const {
    if (source_) return source_->load<T, D>(name);
    if (shape_of(name).rank() == 1)
      return full<T, D>(shape_of(name), name.ends_with(".bias") ? 0 : 1);
    return random_normal<T, D>(shape_of(name), detail::seed_for(seed_, name), 0, 0.02F);
  }

  template <Floating T, Device D>
  [[gnu::noinline]] weight<T, D> load_weight(const std::string& name) const {
    if (source_) return source_->load_weight<T, D>(name);
    if (is_quantized(name)) return quantize(load<T, D>(name), *quantize_);
    return load<T, D>(name);
  }

 private:
  std::shared_ptr<const nlohmann::json> json_;
  llama_config config_;
  std::map<std::string, shape> shapes_;
  std::optional<checkpoint> source_;
  std::uint64_t seed_ = 0;
  std::optional<quant_format> quantize_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/impl/llama_weights.hpp>
#endif
