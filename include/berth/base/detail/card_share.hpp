// Which of a machine's cards belong to which rank.
#pragma once

#include <berth/base/launcher.hpp>

namespace berth::detail {

/// Whether the job has more ranks than this process sees cards, and nobody says how many of them
/// are on this machine. Each rank then starts at the card of its local rank.
inline bool takes_cards_in_turn(const launch_info& info, int visible) {
  return !info.local_size_known && visible < info.local_size && visible > 0;
}

/// Whether the scheduler hides the other ranks' cards from this process.
inline bool sees_only_own_cards(const launch_info& info, int visible) {
  if (visible < info.local_size) return true;
  if (info.launcher != launcher_kind::slurm) return false;
  const auto mentions = [](const char* name, std::string_view part) {
    return environment(name).find(part) != std::string_view::npos;
  };
  if (mentions("SLURM_GPU_BIND", "none") || mentions("SLURM_TRES_BIND", "gpu:none")) return false;
  return !environment("SLURM_GPUS_PER_TASK").empty() || mentions("SLURM_TRES_PER_TASK", "gpu") ||
         mentions("SLURM_GPU_BIND", "per_task") || mentions("SLURM_TRES_BIND", "per_task");
}

/// The card that `cuda:index` means to this rank, of the `visible` ones.
inline int card_for(const launch_info& info, int index, int visible) {
  if (takes_cards_in_turn(info, visible) && index < visible)
    return (info.local_rank % visible + index) % visible;
  return sees_only_own_cards(info, visible) ? index : info.local_rank + index * info.local_size;
}

/// How many of the `visible` cards this rank may take without meeting another.
inline int share_of_cards(const launch_info& info, int visible) {
  if (takes_cards_in_turn(info, visible)) return 1;
  return sees_only_own_cards(info, visible) ? visible : visible / info.local_size;
}

}  // namespace berth::detail
