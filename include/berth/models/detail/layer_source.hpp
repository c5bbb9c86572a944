// A `layer_loader` and a family with their types erased.
#pragma once

#include <berth/models/config.hpp>
#include <berth/models/options.hpp>
#include <berth/models/token_batch.hpp>
#include <berth/nn/experts.hpp>
#include <berth/nn/parameters.hpp>
#include <berth/tensor/detail/erased_device.hpp>

#include <map>

namespace berth {

template <class D>
struct image_context;

namespace detail {

/// Derives a seed from a name, identically on every machine.
BERTH_LAZY u64 seed_for(u64 seed, std::string_view name);

/// "a, b and c"
BERTH_LAZY std::string listed(const std::vector<std::string>& words);

inline constexpr const char* tower_prefix = "visual.";

inline bool in_tower(const std::string& name) { return hub_name(name).starts_with(tower_prefix); }

inline std::string embedding_name(const decoder_config& c) { return c.names.embedding + ".weight"; }
inline std::string head_name(const decoder_config& c) { return c.names.head + ".weight"; }

/// A tensor's name with `stored_prefixes` applied.
BERTH_LAZY std::string name_in_files(const decoder_config& config, const std::string& name);

/// Whether a stored tensor has one of the `unused_prefixes`.
BERTH_LAZY bool is_unused(const decoder_config& config, const std::string& stored);

/// What peft calls a tensor or a module of this model.
inline std::string adapter_name(const decoder_config& config, const std::string& name) {
  return config.names.multimodal ? memory_name(name) : name;
}

enum class tensor_role : std::uint8_t {
  plain,       ///< never quantized on a device
  projection,  ///< a block's matrix, which may be quantized and adapted
  expert,      ///< one expert's, which may be quantized, and is adapted with the others
  stack,       ///< all experts' matrices, which may be quantized and adapted
  router,      ///< never quantized, and adapted only by its parameter's name
  gate,        ///< never quantized, and adapted only by its module's name
  embedding,   ///< dequantized if it is stored quantized
  head         ///< quantized only if it is stored so
};

/// A tensor that a model asks for.
struct tensor_spec {
  shape extents;
  tensor_role role = tensor_role::plain;
  std::optional<float> initial{};  ///< of every element of a random model; nothing for noise
  bool buffer = false;             ///< never trained
  bool inputs_first = false;       ///< a stack that is [experts, in, out] while it is plain

  /// The extents as a quantized tensor has them.
  shape packed_extents() const {
    return inputs_first ? shape{extents[0], extents[2], extents[1]} : extents;
  }
};

inline bool may_be_quantized(tensor_role role) {
  return role == tensor_role::projection || role == tensor_role::expert ||
         role == tensor_role::stack;
}

/// Whether peft adapts it as a linear layer.
inline bool is_lora_module(tensor_role role) {
  return role == tensor_role::projection || role == tensor_role::gate;
}

using tensor_specs = std::map<std::string, tensor_spec>;

/// A weight that a `layer_source` has handed out. It expires if the layers do not keep it.
struct loaded_tensor {
  std::string name;
  std::weak_ptr<storage> plain;
  std::weak_ptr<const quantized_data> packed;
  bool trained;
};

/// Makes a model's layers on one device, frozen, adapted or trainable, and lists the parameters.
class layer_source {
 public:
  using reader = std::function<weight_data(const std::string& name, const tensor_spec&)>;
  /// Whether the model's files have a tensor.
  using finder = std::function<bool(const std::string& name)>;

  /// `options` are resolved. `read` gives tensors of `type` on `place`. `config` must outlive this.
  layer_source(device& place, dtype type, const decoder_config& config, decoder_options options,
               reader read, finder has)
      : place_(&place),
        type_(type),
        config_(&config),
        options_(std::move(options)),
        read_(std::move(read)),
        has_(std::move(has)) {}

  device& place() const { return *place_; }
  dtype type() const { return type_; }
  const decoder_options& options() const { return options_; }
  float norm_epsilon() const { return config_->norm_epsilon; }

  BERTH_LAZY weight_data tensor(const std::string& name, const tensor_spec& spec);

  /// Makes plain values trainable, and lists them.
  BERTH_LAZY weight_data trained(const std::string& name, const weight_data& values);

  BERTH_LAZY linear_data linear(const std::string& module, const shape& extents, bool bias,
                                tensor_role role);

  /// `gate` is the shape of that stack.
  BERTH_LAZY experts_data experts(const std::string& module, const shape& gate, i64 active,
                                  const experts_options& options);

  /// Lists `weight` in `loaded`, and returns it.
  BERTH_LAZY weight_data listed_as(const std::string& name, weight_data weight) {
    loaded.push_back(
        {name, weight.plain.value.memory, weight.packed, weight.plain.origin != nullptr});
    return weight;
  }

  parameter_list parameters;
  std::vector<loaded_tensor> loaded;  ///< without adapters and buffers
  std::map<std::string, shape>
      expert_modules;                     ///< as `experts_of` has them, with their stacks' shapes
  bool projections_cover_experts = true;  ///< no experts so far are `stacked`
  double cost = 0;                        ///< multiply-adds a token in the linear layers so far

 private:
  /// `extents` are [out, in], or [experts, out, in].
  BERTH_LAZY adapter_data adapter_for(const std::string& module, const shape& extents);

  device* place_;
  dtype type_;
  const decoder_config* config_;
  decoder_options options_;
  reader read_;
  finder has_;
};

/// Concatenates the weights of a group for one GEMM, if they are frozen and not quantized.
BERTH_LAZY void join_group(layer_group& group, bool pads_outputs, bool pads_inputs);

/// What passes between blocks: the hidden states, and then any other tensors of the family's
/// struct.
using activations = std::vector<variable>;

class offloaded_input;

struct block_context : sequence_context<erased_device> {
  std::shared_ptr<const void> own{};  ///< the result of the family's `make_context`, if it has one
  /// With offloaded activations: the input of the latest block that has run with this context.
  std::shared_ptr<std::weak_ptr<offloaded_input>> latest_input{};
};

// A family's parts with their types erased.
using embedding_function = std::function<activations(const variable&, const any_tokens&)>;
using block_function = std::function<activations(const activations&, const block_context&)>;
using norm_function = std::function<variable(const variable&)>;
using tower_function =
    std::function<variable(const variable&, const image_context<erased_device>&)>;

/// The optional members that a family has.
struct family_hooks {
  bool embedding = false, final_norm = false, context = false;
  std::size_t tensors = 1;  ///< in its `activations`

  bool reads_tokens() const { return embedding || context; }
};

/// A family, with one model's configuration.
class configured_family {
 public:
  virtual ~configured_family() = default;
  virtual const decoder_config& config() const = 0;
  virtual family_hooks hooks() const = 0;

  virtual embedding_function make_embedding(layer_source& source) const = 0;
  virtual block_function make_block(layer_source& source, i64 index) const = 0;
  virtual norm_function make_final_norm(layer_source& source) const = 0;
  /// Only if the configuration has `images`.
  virtual tower_function make_tower(layer_source& source) const = 0;

  /// A `block_context::own`. The batch's device must be in scope.
  virtual std::shared_ptr<const void> make_context(const any_tokens& batch) const = 0;
};

// The parts of a family that defines none.
BERTH_LAZY embedding_function default_embedding(std::size_t tensors);
BERTH_LAZY norm_function default_final_norm(layer_source& source, const decoder_config& config);

/// The family of one `model_type`.
struct family_entry {
  const char* model_type;
  std::shared_ptr<const configured_family> (*configure)(const config_reader&);
  bool has_tower;
};

using family_list = std::vector<family_entry>;

/// Reads config.json with the family of its `model_type`; `path` is for messages.
BERTH_LAZY std::shared_ptr<const configured_family> configure(const family_list& families,
                                                              const nlohmann::json& contents,
                                                              const std::filesystem::path& path);

struct tensor_listing {
  tensor_specs specs;
  std::vector<std::string> lora_targets;
  std::vector<std::string> default_targets;  ///< which leave a tower alone
  std::map<std::string, shape> expert_modules;
  bool projections_cover_experts = true;
};

/// Makes every block and any tower on a counting device, and lists what they load.
BERTH_LAZY tensor_listing list_tensors(const configured_family& family, layer_source::finder has);

BERTH_LAZY std::map<std::string, shape> shapes_in(const tensor_specs& specs);

/// A weight's name without ".weight".
inline std::string module_of(const std::string& weight) {
  return weight.substr(0, weight.rfind('.'));
}

inline std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

/// Whether `modules_to_save` names the module of this weight.
BERTH_LAZY inline bool trains_whole(const lora_options& options, const std::string& weight) {
  return std::ranges::any_of(options.modules_to_save, [&](const std::string& module) {
    return lora_options::matches(hub_name(module), module_of(weight));
  });
}

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/layer_source.inl>
#endif
