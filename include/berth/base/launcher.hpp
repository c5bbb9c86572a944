// What torchrun, mpirun and srun tell a process about its place among the ranks.
#pragma once

#include <berth/base/device.hpp>

#include <cstdlib>
#include <string_view>

namespace berth {

/// What started this process.
enum class launcher_kind : std::uint8_t { none, torchrun, open_mpi, slurm };

/// A process's place in a job. Alone, it is rank 0 of 1.
struct launch_info {
  launcher_kind launcher = launcher_kind::none;
  int rank = 0;
  int size = 1;
  int local_rank = 0;  ///< among the ranks of this machine
  int local_size = 1;
};

namespace detail {

inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

inline int environment_number(const char* name, int otherwise) {
  const auto value = environment(name);
  if (value.empty()) return otherwise;
  const int number = natural_number(value);
  require(number >= 0, "environment: ", name, " is '", value, "', not a number");
  return number;
}

/// The entry for `node` in a list such as "2(x3),1".
inline int slurm_tasks_on(std::string_view list, int node) {
  for (const auto entry : comma_separated(list)) {
    const auto open = entry.find("(x");
    const int tasks = natural_number(entry.substr(0, open));
    const int repeats = open == std::string_view::npos
                            ? 1
                            : natural_number(entry.substr(open + 2, entry.size() - open - 3));
    if (tasks < 0 || repeats < 0) break;
    if (node < repeats) return tasks;
    node -= repeats;
  }
  fail("environment: SLURM_STEP_TASKS_PER_NODE is '", list, "', which has no entry for this node");
}

}  // namespace detail

/// Reads the launcher's environment variables. Throws if they contradict each other.
inline launch_info read_launcher() {
  using namespace detail;
  const auto has = [](const char* name) { return !environment(name).empty(); };
  const auto read = [](launcher_kind kind, const char* rank, const char* size,
                       const char* local_rank) {
    launch_info info{kind, environment_number(rank, 0), environment_number(size, 1)};
    info.local_rank = environment_number(local_rank, info.rank);
    return info;
  };
  launch_info info;
  // Launchers nest: torchrun may run under srun. A plain batch script has no SLURM_STEP_ variables.
  if (has("RANK") && has("WORLD_SIZE")) {
    info = read(launcher_kind::torchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK");
    info.local_size = environment_number("LOCAL_WORLD_SIZE", info.size);
  } else if (has("OMPI_COMM_WORLD_SIZE")) {
    info = read(launcher_kind::open_mpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                "OMPI_COMM_WORLD_LOCAL_RANK");
    info.local_size = environment_number("OMPI_COMM_WORLD_LOCAL_SIZE", info.size);
  } else if (has("SLURM_STEP_NUM_TASKS")) {
    info = read(launcher_kind::slurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID");
    const auto tasks = environment("SLURM_STEP_TASKS_PER_NODE");
    info.local_size =
        tasks.empty() ? info.size : slurm_tasks_on(tasks, environment_number("SLURM_NODEID", 0));
  }
  require(info.rank < info.size && info.local_rank < info.local_size,
          "environment: the launcher says rank ", info.rank, " of ", info.size, " and local rank ",
          info.local_rank, " of ", info.local_size);
  return info;
}

namespace detail {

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
  return sees_only_own_cards(info, visible) ? index : info.local_rank + index * info.local_size;
}

}  // namespace detail
}  // namespace berth
