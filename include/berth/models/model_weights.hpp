// Where a model's weights come from, whatever its family: a checkpoint, or a seed.
#pragma once

#include <berth/io/checkpoint.hpp>
#include <berth/models/detail/layer_source.hpp>

namespace berth {

/// A model's configuration and its tensors by name. Each tensor is read, or randomly initialised,
/// when it is loaded. Make one as a `decoder_weights<Family>`; copies are cheap.
class model_weights {
 public:
  const decoder_config& config() const { return family_->config(); }
  BERTH_LAZY const nlohmann::json& config_json() const { return *json_; }

  /// The checkpoint; empty for random weights.
  const std::optional<checkpoint>& source() const { return source_; }

  /// The adapter that the checkpoint's folder also holds, or null. As in transformers, it is part
  /// of the model, unless the options give another one.
  const peft_adapter* own_adapter() const { return own_adapter_.get(); }

  /// The vocabulary size: that of `config()`, unless the adapter brings an embedding of another
  /// size.
  BERTH_LAZY std::int64_t vocabulary(const peft_adapter* adapter = nullptr) const;

  /// Every tensor of the model, by the name that transformers gives it.
  BERTH_LAZY std::map<std::string, shape> tensor_shapes() const;

  /// The last parts of the names of the layers that can have an adapter, such as "q_proj". Those of
  /// any tower are among them.
  const std::vector<std::string>& lora_targets() const { return lora_targets_; }

  /// How many layers have experts.
  std::int64_t expert_layers() const { return std::ssize(*expert_modules_) / 2; }

  /// The options with their final `lora`: an adapter's settings are filled in, and the default
  /// targets become this family's, without a tower's. Throws for options that do not fit
  /// the model.
  BERTH_LAZY decoder_options resolve(decoder_options options) const;

  /// The same model, with its plain matrices quantized to `format` as they are loaded.
  BERTH_LAZY model_weights quantized(quant_format format) const {
    model_weights copy = *this;
    copy.quantize_ = format;
    if (source_) copy.source_.emplace(source_->folder(), load_options{.quantize = format});
    return copy;
  }

  BERTH_LAZY bool contains(const std::string& name) const;
  BERTH_LAZY const shape& shape_of(const std::string& name) const;

  /// The tensor's name in `source()`, which may spell it otherwise, or store only a tied head.
  BERTH_LAZY std::string stored_name(const std::string& name) const;

  BERTH_LAZY bool is_quantized(const std::string& name) const;

  /// Whether the tensor stays as it is when all weights are trained.
  bool is_buffer(const std::string& name) const { return spec_of(name).buffer; }

  /// What `load_weight` with elements of `type` will occupy.
  BERTH_LAZY std::size_t bytes_on_device(const std::string& name, dtype type) const;

  template <Floating T, Device D>
  tensor<T, D> load(const std::string& name) const {
    return detail::access::make<T, D>(
        read(detail::device_for<D>(), dtype_of<T>, name, false).plain);
  }

  /// A layer's matrix, which stays quantized if `is_quantized(name)`. A quantized stack of
  /// experts is [experts, out, in], whatever its `shape_of`.
  template <Floating T, Device D>
  weight<T, D> load_weight(const std::string& name) const {
    return detail::access::typed<weight<T, D>>(
        read(detail::device_for<D>(), dtype_of<T>, name, true));
  }

 protected:
  BERTH_LAZY model_weights(const detail::family_list& families, checkpoint source);
  BERTH_LAZY model_weights(const detail::family_list& families, const nlohmann::json& config,
                           std::uint64_t seed, std::optional<quant_format> quantize);

 private:
  friend struct detail::access;

  friend detail::weight_data load_erased(const model_weights& weights, const std::string& name,
                                         detail::device& place, dtype type, bool as_weight) {
    return weights.read(place, type, name, as_weight);
  }

  /// A matrix's shards along axis 0. If it is stored quantized, its blocks decide their sizes.
  friend std::vector<detail::weight_data> load_rows(const model_weights& weights,
                                                    const std::string& name,
                                                    const std::vector<detail::device*>& places,
                                                    const std::vector<detail::region>& rows,
                                                    dtype type, bool as_weight) {
    return weights.read_rows(places, rows, type, name, as_weight);
  }

  friend const detail::tensor_spec& spec_in(const model_weights& weights, const std::string& name) {
    return weights.spec_of(name);
  }

  /// Makes layers from `weights`, which must outlive the result.
  friend detail::layer_source layers_from(const model_weights& weights, detail::device& place,
                                          dtype type, const decoder_options& resolved) {
    return weights.source_on(place, type, resolved);
  }
  BERTH_LAZY detail::layer_source source_on(detail::device& place, dtype type,
                                            decoder_options resolved) const;

  const std::shared_ptr<const detail::configured_family>& erased() const { return family_; }

  BERTH_LAZY void describe(const detail::family_list& families, const std::filesystem::path& path);
  BERTH_LAZY void check_source() const;
  BERTH_LAZY void resolve_targets(std::vector<std::string>& targets,
                                  const peft_adapter* adapter) const;
  BERTH_LAZY [[noreturn]] void refuse_target(const std::string& target) const;
  BERTH_LAZY void check_adapted_layers(const lora_options& lora, const peft_adapter& adapter) const;
  BERTH_LAZY void check_saved_modules(const lora_options& lora, const peft_adapter* adapter) const;
  BERTH_LAZY void check_adapted_experts(const lora_options& lora,
                                        const peft_adapter* adapter) const;
  BERTH_LAZY const detail::tensor_spec& spec_of(const std::string& name) const;
  BERTH_LAZY detail::weight_data read(detail::device& place, dtype type, const std::string& name,
                                      bool as_weight) const;
  BERTH_LAZY std::vector<detail::weight_data> read_rows(const std::vector<detail::device*>& places,
                                                        const std::vector<detail::region>& rows,
                                                        dtype type, const std::string& name,
                                                        bool as_weight) const;
  BERTH_LAZY detail::weight_data read_stack(detail::device& place, dtype type,
                                            const std::string& name, bool packed) const;
  /// The layout that this model gives a plain stack, if it quantizes it.
  BERTH_LAZY std::optional<detail::quant_layout> stack_layout(const std::string& name) const;

  std::shared_ptr<const nlohmann::json> json_;
  std::shared_ptr<const detail::configured_family> family_;
  std::shared_ptr<const detail::tensor_specs> specs_;
  std::vector<std::string> lora_targets_, default_targets_;
  std::shared_ptr<const std::map<std::string, shape>> expert_modules_;
  bool projections_cover_experts_ = true;
  std::optional<checkpoint> source_;
  std::shared_ptr<const peft_adapter> own_adapter_;
  std::uint64_t seed_ = 0;
  std::optional<quant_format> quantize_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/model_weights.inl>
#endif
