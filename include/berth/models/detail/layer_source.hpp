// A `layer_loader` and a family with their types erased.
#pragma once

#include <berth/models/config.hpp>
#include <berth/models/image_context.hpp>
#include <berth/models/options.hpp>
#include <berth/nn/experts.hpp>
#include <berth/nn/parameters.hpp>
#include <berth/tensor/detail/erased_device.hpp>

#include <map>

namespace berth {

namespace detail {

inline constexpr const char* embedding_name = "model.embed_tokens.weight";
inline constexpr const char* final_norm_name = "model.norm.weight";
inline constexpr const char* head_name = "lm_head.weight";

/// A seed of its own for each name, the same on every machine.
u64 seed_for(u64 seed, std::string_view name);

/// "a, b and c"
std::string listed(const std::vector<std::string>& words);

inline std::string block_prefix(i64 block) { return text("model.layers.", block, "."); }

inline constexpr const char* tower_prefix = "visual.";

inline bool in_tower(const std::string& name) { return hub_name(name).starts_with(tower_prefix); }

/// What peft calls a tensor or a module of this model.
inline std::string adapter_name(const decoder_config& config, const std::string& name) {
  return config.images ? memory_name(name) : name;
}

enum class tensor_role : std::uint8_t {
  plain,       ///< never quantized on a device
  projection,  ///< a block's matrix, which may be quantized and adapted
  expert,      ///< one expert's, which may be quantized, and is adapted with the others
  embedding,   ///< dequantized if it is stored quantized
  head         ///< quantized only if it is stored so
};

/// A tensor that a model asks for.
struct tensor_spec {
  shape extents;
  tensor_role role = tensor_role::plain;
  std::optional<float> initial{};  ///< of every element of a random model; nothing for noise
};

inline bool may_be_quantized(tensor_role role) {
  return role == tensor_role::projection || role == tensor_role::expert;
}

using tensor_specs = std::map<std::string, tensor_spec>;

/// Makes a model's layers on one device, frozen, adapted or trainable, and lists what learns.
class layer_source {
 public:
  using reader = std::function<weight_data(const std::string& name, const tensor_spec&)>;

  /// `options` are resolved. `read` gives tensors of `type` on `place`.
  layer_source(device& place, dtype type, const decoder_config& config, decoder_options options,
               reader read)
      : place_(&place),
        type_(type),
        norm_epsilon_(config.norm_epsilon),
        has_tower_(config.images.has_value()),
        options_(std::move(options)),
        read_(std::move(read)) {}

  device& place() const { return *place_; }
  dtype type() const { return type_; }
  float norm_epsilon() const { return norm_epsilon_; }

  weight_data tensor(const std::string& name, const tensor_spec& spec);

  /// Makes plain values trainable, and lists them.
  weight_data trained(const std::string& name, const weight_data& values);

  linear_data linear(const std::string& module, const shape& extents, bool bias, tensor_role role);

  /// `gate` is the shape of that stack.
  experts_data experts(const std::string& module, const shape& gate, i64 active);

  parameter_list parameters;
  std::map<std::string, shape>
      expert_modules;  ///< as `experts_of` has them, with their stacks' shapes
  double cost = 0;     ///< multiply-adds a token in the linear layers so far

 private:
  /// `extents` are [out, in], or [experts, out, in].
  adapter_data adapter_for(const std::string& module, const shape& extents);

  device* place_;
  dtype type_;
  float norm_epsilon_;
  bool has_tower_;
  decoder_options options_;
  reader read_;
};

/// Lays the weights of a group side by side, if they are frozen and plain.
void join_group(layer_group& group, bool pads_outputs, bool pads_inputs);

/// A block with its types erased.
using block_function =
    std::function<variable(const variable&, const sequence_context<erased_device>&)>;

using tower_function =
    std::function<variable(const variable&, const image_context<erased_device>&)>;

/// A family, with one model's configuration.
class configured_family {
 public:
  virtual ~configured_family() = default;
  virtual const decoder_config& config() const = 0;

  block_function make_block(layer_source& source, i64 index) const {
    const erased_device_scope scope(source.place());
    return make_typed_block(source, static_cast<int>(index));
  }

  /// Only if the configuration has `images`.
  tower_function make_tower(layer_source& source) const {
    const erased_device_scope scope(source.place());
    return make_typed_tower(source);
  }

 private:
  virtual block_function make_typed_block(layer_source& source, int index) const = 0;
  virtual tower_function make_typed_tower(layer_source& source) const = 0;
};

/// The family of one `model_type`.
struct family_entry {
  const char* model_type;
  std::shared_ptr<const configured_family> (*configure)(const config_reader&);
  bool has_tower;
};

using family_list = std::vector<family_entry>;

/// Reads config.json with the family of its `model_type`; `path` is for messages.
std::shared_ptr<const configured_family> configure(const family_list& families,
                                                   const nlohmann::json& contents,
                                                   const std::filesystem::path& path);

struct tensor_listing {
  tensor_specs specs;
  std::vector<std::string> lora_targets;
  std::vector<std::string> default_targets;  ///< which leave a tower alone
  std::map<std::string, shape> expert_modules;
};

/// Makes every block and any tower on a device without memory, and notes what it asks for.
tensor_listing list_tensors(const configured_family& family);

std::map<std::string, shape> shapes_in(const tensor_specs& specs);

/// A weight's name without ".weight".
inline std::string module_of(const std::string& weight) {
  return weight.substr(0, weight.rfind('.'));
}

/// Whether `modules_to_save` names the module of this weight.
inline bool trains_whole(const lora_options& options, const std::string& weight) {
  return std::ranges::any_of(options.modules_to_save, [&](const std::string& module) {
    return lora_options::matches(hub_name(module), module_of(weight));
  });
}

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/layer_source.inl>
#endif
