// The loader that gives a family its layers.
#pragma once

#include <berth/models/model_weights.hpp>

namespace berth {

/// Options of `layer_loader::linear` and `linears`.
struct linear_options {
  bool bias = false;
  bool plain = false;  ///< never quantized and never adapted
  /// For a `feed_forward_sublayer` whose width is no multiple of 8: the first for its gate and up,
  /// the second for its output. GPUs then store frozen weights with zero padding, which no shape
  /// shows.
  bool pad_outputs = false, pad_inputs = false;
  /// Never quantized, and adapted only if a target names it: as one of peft's `target_parameters`.
  bool router = false;
  /// Likewise, but one of peft's `target_modules`: a small gate that is a linear layer in PyTorch.
  bool by_name = false;
};

/// One of the layers that `layer_loader::linears` makes.
struct linear_shape {
  std::string name;
  std::int64_t outputs = 0;
};

/// The sizes for `layer_loader::experts`.
struct experts_shape {
  std::int64_t count = 0;
  std::int64_t active = 0;  ///< for each token
  std::int64_t hidden = 0, width = 0;
};

/// Hands out layers on `D` by name and size: frozen, adapted or trainable, as the options say.
///
/// berth also calls `make_block` with a loader whose tensors have no elements behind them. That
/// gives the tensors which a checkpoint must have, the LoRA targets, and the planner's costs. So
/// ask for each name once, and do not read a tensor's values on the host.
template <Floating T, Device D>
class layer_loader {
 public:
  /// For loading layers by yourself. `prefix`, such as "model.layers.3.", comes before every name.
  /// The weights, and any adapter, must outlive the loader.
  layer_loader(const model_weights& weights, const decoder_options& options, std::string prefix)
      : owned_(std::make_shared<detail::layer_source>(
            layers_from(weights, detail::device_for<D>(), dtype_of<T>, weights.resolve(options)))),
        source_(owned_.get()),
        prefix_(std::move(prefix)) {}

  /// The tensor `name`. In a model with random weights, each element is `initial`, or without that,
  /// noise.
  tensor<T, D> values(const std::string& name, const shape& extents,
                      std::optional<float> initial = 0.0F) {
    return detail::access::make<T, D>(
        source_->tensor(prefix_ + name, {.extents = extents, .initial = initial}).plain);
  }

  /// The same for a tensor that is never trained, as a buffer is in PyTorch.
  tensor<T, D> buffer(const std::string& name, const shape& extents, float initial = 0) {
    const detail::tensor_spec spec{.extents = extents, .initial = initial, .buffer = true};
    return detail::access::make<T, D>(source_->tensor(prefix_ + name, spec).plain);
  }

  /// NAME.weight, with the model's epsilon. A random model's weight is 1 - `offset`.
  rms_norm<T, D> norm(const std::string& name, std::int64_t size, float offset = 0) {
    return {values(name + ".weight", {size}, 1 - offset), source_->norm_epsilon()};
  }

  /// NAME.weight, which is [outputs, inputs], with any NAME.bias and adapter.
  berth::linear<T, D> linear(const std::string& name, std::int64_t inputs, std::int64_t outputs,
                             linear_options options = {}) {
    return linears({{name, outputs}}, inputs, options)[0];
  }

  /// Layers that read the same input. A sublayer computes all of them in one GEMM.
  std::vector<berth::linear<T, D>> linears(const std::vector<linear_shape>& layers,
                                           std::int64_t inputs, linear_options options = {}) {
    using namespace detail;
    tensor_role role = options.by_name ? tensor_role::gate : tensor_role::projection;
    if (options.router) role = tensor_role::router;
    if (options.plain) role = tensor_role::plain;
    layer_group group;
    for (const linear_shape& layer : layers) {
      group.push_back(
          source_->linear(prefix_ + layer.name, {layer.outputs, inputs}, options.bias, role));
    }
    join_group(group, options.pad_outputs, options.pad_inputs);
    if (!group.empty()) source_->listed_as(prefix_ + layers[0].name + ".weight", group[0].weight);
    std::vector<berth::linear<T, D>> typed(group.size());
    for (std::size_t i = 0; i < group.size(); ++i) {
      const auto& [matrix, bias, own] = group[i];
      typed[i].weight = access::typed<weight<T, D>>(matrix);
      typed[i].bias = access::make<T, D>(bias);
      typed[i].adapter = typed_adapter(own);
    }
    return typed;
  }

  /// The stacks NAME.gate_up_proj and NAME.down_proj, or NAME.N.gate_proj.weight and those of
  /// up_proj and down_proj, as the checkpoint has them, with any adapters. NAME ends in "experts".
  berth::experts<T, D> experts(const std::string& name, const experts_shape& size,
                               const experts_options& options = {}) {
    using namespace detail;
    require(lora_options::matches("experts", prefix_ + name), "layer_loader: the name '", name,
            "' does not end in \"experts\", as peft needs");
    const experts_data all = source_->experts(prefix_ + name, {size.count, size.width, size.hidden},
                                              size.active, options);
    return {access::typed<weight<T, D>>(all.gate),
            access::typed<weight<T, D>>(all.up),
            access::typed<weight<T, D>>(all.down),
            typed_adapter(all.gate_up_adapter),
            typed_adapter(all.down_adapter),
            {},
            access::make<T, D>(all.gate_up_bias),
            access::make<T, D>(all.down_bias),
            options.gate,
            options.inputs_first};
  }

  /// The trainable tensors among those loaded so far.
  const parameter_list& parameters() const { return source_->parameters; }

 private:
  friend struct detail::access;

  layer_loader(detail::layer_source* source, std::string prefix)
      : source_(source), prefix_(std::move(prefix)) {}

  static std::optional<lora<D>> typed_adapter(const detail::adapter_data& own) {
    using detail::access;
    if (!own.a) return {};
    return lora<D>{access::make<float, D>(own.a), access::make<float, D>(own.b), own.scale,
                   own.dropout, own.seed};
  }

  std::shared_ptr<detail::layer_source> owned_;
  detail::layer_source* source_;
  std::string prefix_;
};

/// A vision tower is called with the pixels and with this description of a batch's images. The
/// pixels are normalised, and have a square for each image token: [tokens, side, side, 3]. It
/// returns [tokens, hidden].
template <class D>
struct image_context {
  std::vector<image_place> images;       ///< at least one; each begins where the one before ends
  tensor<std::int64_t, D> dropout_keys;  ///< one a token; without a value, no adapter drops out
  bool recompute = false;  ///< the tower is trained, and should use activation checkpointing
};

}  // namespace berth
