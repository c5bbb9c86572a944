// Writing adapters and checkpoints.
#pragma once

#include <berth/io/detail/json.hpp>
#include <berth/models/save.hpp>

namespace berth {
namespace detail {

inline void write_text(const std::filesystem::path& path, std::string_view contents) {
  output_file file(path);
  file.write(contents);
  file.commit();
}

/// peft would drop a module that the targets do not name, as the default ones do not for Phi-3.
inline lora_options covering(lora_options options, const std::vector<std::string>& modules) {
  const bool by_default = options.targets == lora_options::all_projections();
  for (const std::string& module : modules) {
    if (options.covers(module)) continue;
    options.targets.push_back(by_default ? module.substr(module.rfind('.') + 1) : module);
  }
  return options;
}

}  // namespace detail

BERTH_OUT_OF_LINE void save_adapter(const std::filesystem::path& folder,
                                    const parameter_list& parameters, const lora_options& options,
                                    const std::string& base_model) {
  using namespace detail;
  safetensors_writer writer;
  writer.set_metadata("format", "pt");
  i64 rank = options.rank;
  std::vector<std::string> modules;
  for (const parameter& each : parameters) {
    const std::string_view name = each.name();
    require(name.ends_with(".adapter.a") || name.ends_with(".adapter.b"), "save_adapter: ", name,
            " is not part of an adapter");
    const std::string_view module = name.substr(0, name.rfind(".adapter."));
    if (name.back() == 'a') {
      rank = each.shape()[0];
      modules.emplace_back(module);
    }
    add_erased(writer, peft_key(module, name.back() == 'a' ? 'A' : 'B'), access::of(each).value);
  }
  writer.save(folder / "adapter_model.safetensors");
  write_text(folder / "adapter_config.json",
             lora_config_text(covering(with_rank(options, rank), modules), base_model));
}

BERTH_OUT_OF_LINE void save_checkpoint(const std::filesystem::path& folder,
                                       const parameter_list& parameters,
                                       const model_weights& start) {
  using namespace detail;
  require(parameters.size() == start.tensor_shapes().size(), "save_checkpoint: the model has ",
          start.tensor_shapes().size(), " tensors, but ", parameters.size(),
          " are trained; save an adapter with save_adapter");
  safetensors_writer writer;
  writer.set_metadata("format", "pt");
  for (const parameter& each : parameters) {
    require(start.contains(each.name()), "save_checkpoint: the model has no tensor ", each.name());
    add_erased(writer, each.name(), access::of(each).value);
  }
  writer.save(folder / "model.safetensors");

  nlohmann::json config = start.config_json();
  const dtype type = access::of(parameters[0]).value.type;
  config["dtype"] = type == dtype::f32 ? "float32" : (type == dtype::bf16 ? "bfloat16" : "float16");
  if (config.contains("torch_dtype")) config["torch_dtype"] = config["dtype"];
  config.erase("quantization_config");
  write_text(folder / "config.json", config.dump(2) + "\n");
  if (!start.source()) return;
  for (const char* name : companion_files) {
    if (!exists(start.source()->folder() / name)) continue;
    const input_file file(start.source()->folder() / name);
    write_text(folder / name, file.read(0, file.size()));
  }
}

}  // namespace berth
