// The layout of Hugging Face's local cache: CACHE/models--OWNER--NAME/snapshots/REVISION.
#pragma once

#include <berth/base/detail/environment.hpp>
#include <berth/io/detail/folder.hpp>

namespace berth::detail {

inline constexpr std::string_view cached_model_prefix = "models--";

/// A model on the hub. An empty revision stands for the main branch.
struct hub_model {
  std::string name, revision;
};

/// The model whose cached snapshot is `folder`, if it is one.
BERTH_LAZY inline std::optional<hub_model> hub_model_in(const std::filesystem::path& folder) {
  std::error_code missing;
  const std::filesystem::path snapshot = canonical(folder, missing);
  std::string name = snapshot.parent_path().parent_path().filename();
  if (snapshot.parent_path().filename() != "snapshots" || !name.starts_with(cached_model_prefix))
    return {};
  name.erase(0, cached_model_prefix.size());
  if (const auto at = name.find("--"); at != std::string::npos) name.replace(at, 2, "/");
  return hub_model{name, snapshot.filename()};
}

/// The cache's folder, as huggingface_hub chooses it.
BERTH_LAZY inline std::filesystem::path hub_cache() {
  for (const auto& [variable, below] : {std::pair("HF_HUB_CACHE", ""),
                                        {"HUGGINGFACE_HUB_CACHE", ""},
                                        {"HF_HOME", "hub"},
                                        {"XDG_CACHE_HOME", "huggingface/hub"}}) {
    if (const std::string value(environment(variable)); !value.empty())
      return std::filesystem::path(value) / below;
  }
  return std::filesystem::path(environment("HOME")) / ".cache/huggingface/hub";
}

/// The model's snapshot, if the cache has it. The revision is a commit, a branch or a tag.
BERTH_LAZY inline std::optional<std::filesystem::path> cached_snapshot(hub_model model) {
  if (model.revision.empty()) model.revision = "main";
  if (!stays_inside(model.name) || !stays_inside(model.revision)) return {};
  if (const auto at = model.name.find('/'); at != std::string::npos)
    model.name.replace(at, 1, "--");
  const std::filesystem::path entry = hub_cache() / text(cached_model_prefix, model.name);
  const std::filesystem::path snapshot = is_present(entry / "refs" / model.revision)
                                             ? snapshot_named_by(entry, model.revision)
                                             : entry / "snapshots" / model.revision;
  return is_present(snapshot) ? std::optional(snapshot) : std::nullopt;
}

}  // namespace berth::detail
