// Finding an adapter's base model.
#pragma once

#include <berth/io/detail/hub_cache.hpp>
#include <berth/io/open_model.hpp>

namespace berth {
namespace detail {

BERTH_LAZY inline bool holds_only_adapter(const std::filesystem::path& folder) {
  return is_present(folder / "adapter_config.json") && !is_present(folder / "model.safetensors") &&
         !is_present(folder / "model.safetensors.index.json") &&
         !(is_present(folder / "config.json") &&
           read_json_file(folder / "config.json").contains("transformers_weights"));
}

/// The folder of an adapter's base model. A relative path is tried from the working directory, as
/// in transformers, and then from the adapter's parent folder.
BERTH_LAZY inline std::filesystem::path base_folder_of(const std::filesystem::path& adapter) {
  const nlohmann::json config = read_json_file(adapter / "adapter_config.json");
  const hub_model base{std::string(string_in(member(config, "base_model_name_or_path"))),
                       std::string(string_in(member(config, "revision")))};
  const char* way_out = "; give the base's folder as the model, and this one as the adapter";
  require_of(adapter, !base.name.empty(), "this adapter does not name its base model", way_out);
  for (const std::filesystem::path& folder :
       {std::filesystem::path(base.name), adapter / ".." / base.name}) {
    if (is_present(folder) && !holds_only_adapter(folder)) return folder;
  }
  if (const auto snapshot = cached_snapshot(base)) return *snapshot;
  fail<file_error>(adapter, ": this adapter's base model '", printable(base.name), "'",
                   base.revision.empty() ? "" : " (revision " + printable(base.revision) + ")",
                   " is neither a checkpoint's folder nor in the hub's cache ", hub_cache(),
                   way_out);
}

}  // namespace detail

BERTH_OUT_OF_LINE opened_model open_model(const model_request& request) {
  using namespace detail;
  std::filesystem::path folder = request.model;
  if (!is_present(folder)) folder = cached_snapshot({request.model, ""}).value_or(folder);
  folder = model_folder(folder);
  std::optional<peft_adapter> adapter;
  if (!request.adapter.empty())
    adapter.emplace(request.adapter);
  else if (is_present(folder / "adapter_config.json"))
    adapter.emplace(folder);
  if (holds_only_adapter(folder)) folder = base_folder_of(folder);

  std::string quantize = request.quantize;
  if (quantize.empty() && adapter) quantize = adapter->base_quantization();
  if (quantize.empty()) quantize = request.default_quantize;
  load_options options{.progress = request.progress};
  if (quantize != "off") options.quantize = parse_quant_format(quantize);
  return {checkpoint(folder, std::move(options)), std::move(adapter), quantize};
}

}  // namespace berth
