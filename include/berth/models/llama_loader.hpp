// Builds a Llama's layers on their devices, frozen, adapted or trainable.
#pragma once

#include <berth/models/llama_block.hpp>
#include <berth/models/llama_weights.hpp>

namespace berth {

/// How a `llama` is split, and what of it learns.
struct llama_options {
  /// How many blocks each device gets; by default as even as can be.
  std::vector<std::int64_t> blocks{};
  /// What is trained: new adapters, those of `adapter`, or with `full` every weight.
  std::optional<lora_options> lora{};
  /// `lora`, if also given, gives its scale, dropout and targets.
  const peft_adapter* adapter = nullptr;
  bool full = false;
  /// Keep only each block's input for the backward pass, and run the block again there.
  bool recompute = false;
  std::uint64_t seed = 0;  ///< of new adapters and of dropout
};

namespace detail {

class llama_loader {
 public:
  /// Checks everything that can be checked before the first tensor is read.
  llama_loader(const llama_weights& weights, llama_options options, std::size_t devices);

  const llama_config& config() const { return weights_->config(); }
  const llama_options& options() const { return options_; }

  i64 first_block(std::size_t device) const;

  /// Without a value if the model has no such tensor.
  template <Floating T, Device D>
  [[gnu::noinline]] tensor<T, D> load(const std::string& name) const {
    if (!weights_->contains(name)) return {};
    const auto values = weights_->load<T, D>(name);
    return options_.full ? trainable(values) : values;
  }

  template <Floating T, Device D>
  [[gnu::noinline]] rms_norm<T, D> load_norm(const std::string& module) const {
    return {load<T, D>(module + ".weight"), config().norm_epsilon};
  }

  template <Floating T, Device D>
  weight<T, D> load_matrix(const std::string& name) const {
    return options_.full ? load<T, D>(name) : weights_->load_weight<T, D>(name);
  }

  template <Floating T, Device D>
  [[gnu::noinline]] linear<T, D> load_linear(const std::string& module) const {
    linear<T, D> layer{load_matrix<T, D>(module + ".weight"), load<T, D>(module + ".bias"), {}};
    if (options_.lora && options_.lora->covers(module)) layer.adapter = load_adapter<D>(module);
    return layer;
  }

  template <Floating T, Device D>
  llama_block<T, D> load_block(i64 index) const {
    const std::string prefix = llama_config::block_name(index) + ".";
    const auto norm = [&](const char* name) { return load_norm<T, D>(prefix + name); };
    const auto layer = [&](const char* name) { return load_linear<T, D>(prefix + name); };
    return {norm("input_layernorm"),
            {layer("self_attn.q_proj"), layer("self_attn.k_proj"), layer("self_attn.v_proj"),
             layer("self_attn.o_proj"), norm("self_attn.q_norm"), norm("self_attn.k_norm")},
            norm("post_attention_layernorm"),
            {layer("mlp.gate_proj"), layer("mlp.up_proj"), layer("mlp.down_proj")}};
  }

 private:
  template <Device D>
  [[gnu::noinline]] lora<D> load_adapter(const std::string& module) const {
    const lora_options& chosen = *options_.lora;
    const u64 seed = seed_for(options_.seed, module);
    const auto dropout = static_cast<float>(chosen.dropout);
    if (options_.adapter == nullptr)
      return make_lora<D>(weights_->shape_of(module + ".weight"), chosen.rank, chosen.scale(), seed,
                          dropout);
    const auto [a, b] = options_.adapter->load<D>(module);
    return {trainable(a), trainable(b), chosen.scale(), dropout, seed};
  }

  void check_targets(const lora_options& chosen) const;

  const llama_weights* weights_;
  llama_options options_;
};

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/impl/llama_loader.hpp>
#endif
