// Finds and opens the files of a Hugging Face checkpoint.
#pragma once

#include <berth/base/detail/text.hpp>
#include <berth/io/detail/reader.hpp>

namespace berth::detail {

/// Whether there is a file, a folder or a link of that name, even a broken one.
inline bool is_present(const std::filesystem::path& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0;
}

/// Whether a relative path stays inside its folder. Symlinks are allowed: the hub's cache uses
/// them.
inline bool stays_inside(std::string_view name) {
  return !name.empty() && name[0] != '/' && name.find('\0') == std::string_view::npos &&
         text("/", name, "/").find("/../") == std::string::npos;
}

/// Throws if the name is that of a format that berth does not read.
BERTH_LAZY inline void refuse_foreign_file(const std::filesystem::path& path) {
  const std::string_view name = path.native();
  require_of(path, !name.ends_with(".gguf"),
             "berth does not read GGUF; download the model's safetensors files");
  for (const char* ending : {".bin", ".pt", ".pth", ".ckpt", ".pkl"}) {
    require_of(path, !name.ends_with(ending) || name.ends_with("training_args.bin"),
               "berth does not read pickle files; download the model's safetensors files, or "
               "write them with save_pretrained");
  }
}

/// The snapshot that a branch or a tag points to, within a model's entry in the hub's cache.
BERTH_LAZY inline std::filesystem::path snapshot_named_by(const std::filesystem::path& entry,
                                                          const std::string& branch) {
  const input_file reference(entry / "refs" / branch);
  const std::string revision(
      trimmed(reference.read(0, smaller<std::size_t>(reference.size(), 256))));
  require_of(reference.path(), stays_inside(revision), "this names no snapshot");
  return entry / "snapshots" / revision;
}

/// The folder with the files: `folder` itself, or the current snapshot of a model in the hub's
/// cache.
BERTH_LAZY inline std::filesystem::path model_folder(const std::filesystem::path& folder) {
  struct stat status{};
  require_call(::stat(folder.c_str(), &status) == 0, "open the checkpoint folder", folder);
  if (!S_ISDIR(status.st_mode)) refuse_foreign_file(folder);
  require_of(folder, S_ISDIR(status.st_mode), "this is a file; give the checkpoint's folder");
  if (is_present(folder / "config.json") || !is_present(folder / "refs/main")) return folder;
  return snapshot_named_by(folder, "main");
}

struct open_shards {
  std::map<std::string, tensor_file, std::less<>> files;
  std::map<std::string_view, stored_tensor> tensors;

  BERTH_LAZY const tensor_file& open(const std::filesystem::path& folder, std::string_view name) {
    if (const auto known = files.find(name); known != files.end()) return known->second;
    const tensor_file& shard = files.try_emplace(std::string(name), folder / name).first->second;
    for (const auto& [key, entry] : shard.header.entries) {
      const auto [earlier, added] = tensors.emplace(key, stored_tensor{entry, &shard, key});
      if (!added) fail<file_error>(earlier->second.label(), " is also in ", printable(name));
    }
    require_of(folder, std::ssize(tensors) <= max_tensors, "the checkpoint has more than ",
               max_tensors, " tensors, which is the limit");
    return shard;
  }
};

BERTH_LAZY [[noreturn]] inline void explain_missing_weights(const std::filesystem::path& folder) {
  std::error_code ignored;
  bool has_shards = false;
  for (const auto& item : std::filesystem::directory_iterator(folder, ignored)) {
    has_shards = has_shards || item.path().extension() == ".safetensors";
  }
  for (const auto& item : std::filesystem::directory_iterator(folder, ignored)) {
    if (!has_shards) refuse_foreign_file(item.path());
  }
  fail<file_error>(folder, ": there is neither model.safetensors nor model.safetensors.index.json",
                   is_present(folder / "adapter_config.json")
                       ? "; this is an adapter, so give its base model's folder"
                       : "");
}

/// The file with the weights, or their index, chosen in the order of transformers.
BERTH_LAZY inline std::string weights_file(const std::filesystem::path& folder,
                                           const nlohmann::json& config) {
  if (const nlohmann::json& named = member(config, "transformers_weights"); !named.is_null()) {
    const std::string_view name = string_in(named);
    require_of(folder / "config.json",
               stays_inside(name) &&
                   (name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json")),
               "transformers_weights is ", printable(named.dump()),
               ", which names no safetensors file or index inside the folder");
    return std::string(name);
  }
  const char* single = "model.safetensors";
  const char* index = "model.safetensors.index.json";
  std::error_code ignored;
  if (is_regular_file(folder / single, ignored)) return single;
  if (is_present(folder / index)) return index;
  if (!is_present(folder / single)) explain_missing_weights(folder);
  return single;  // opening it tells what is wrong with it
}

/// Opens every shard, and checks them against the index.
BERTH_LAZY inline void open_weights(open_shards& shards, const std::filesystem::path& folder,
                                    const nlohmann::json& config) {
  const std::string name = weights_file(folder, config);
  if (name.ends_with(".safetensors")) {
    shards.open(folder, name);
    return;
  }
  const auto path = folder / name;
  const nlohmann::json index = read_json_file(path);
  const nlohmann::json& map = member(index, "weight_map");
  require_of(path, map.is_object() && !map.empty(), "there is no weight_map with tensors in it");
  for (auto item = map.begin(); item != map.end(); ++item) {
    if (!stays_inside(string_in(*item))) {
      fail<file_error>(path, ": ", printable(item.key()), " is said to be in '",
                       printable(string_in(*item)), "', which is no file inside the folder");
    }
  }
  for (const nlohmann::json& shard : map) shards.open(folder, string_in(shard));
  // transformers uses the index only as a list of files. So a tensor may be in another shard, and
  // optional tensors may be missing.
  for (auto item = map.begin(); item != map.end(); ++item) {
    const std::string& tensor = item.key();
    if (shards.tensors.contains(tensor) || tensor == "lm_head.weight" ||
        tensor.ends_with("rotary_emb.inv_freq"))
      continue;
    fail<file_error>(folder / string_in(*item), ": the index lists ", printable(tensor),
                     ", but it is not there");
  }
}

}  // namespace berth::detail
