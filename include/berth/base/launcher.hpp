// A process's rank, world size and GPUs, from the environment of torchrun, mpirun or srun.
#pragma once

#include <berth/base/detail/environment.hpp>
#include <berth/base/device.hpp>

namespace berth {

/// What started this process.
enum class launcher_kind : std::uint8_t { none, torchrun, open_mpi, slurm };

/// Rank and world size. Without a launcher, a process is rank 0 of 1.
struct launch_info {
  launcher_kind launcher = launcher_kind::none;
  int rank = 0;
  int size = 1;
  int local_rank = 0;  ///< among the ranks of this machine
  int local_size = 1;
  bool local_size_known = true;  ///< if the launcher does not give it, `local_size` is `size`
};

/// Reads the launcher's environment variables. Throws if they contradict each other.
inline launch_info read_launcher() {
  using namespace detail;
  const auto has = [](const char* name) { return !environment(name).empty(); };
  const auto read = [&](launcher_kind kind, const char* rank, const char* size,
                        const char* local_rank, const char* local_size) {
    launch_info info{kind, environment_number(rank, 0), environment_number(size, 1)};
    info.local_rank = environment_number(local_rank, info.rank);
    info.local_size_known = has(local_size);
    const bool listed = kind == launcher_kind::slurm && info.local_size_known;
    info.local_size =
        listed ? slurm_tasks_on(environment(local_size), environment_number("SLURM_NODEID", 0))
               : environment_number(local_size, info.size);
    return info;
  };
  const auto read_mpi_or_slurm = [&] {
    if (has("OMPI_COMM_WORLD_SIZE")) {
      return read(launcher_kind::open_mpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                  "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE");
    }
    if (!has("SLURM_STEP_NUM_TASKS")) return launch_info{};  // as in a plain batch script
    return read(launcher_kind::slurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
                "SLURM_STEP_TASKS_PER_NODE");
  };
  // Launchers nest: torchrun may run under srun.
  launch_info info =
      has("RANK") && has("WORLD_SIZE")
          ? read(launcher_kind::torchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
          : read_mpi_or_slurm();
  if (info.launcher == launcher_kind::torchrun && !info.local_size_known) {
    // Scripts often copy only the rank and the size from the launcher that started them.
    const launch_info outer = read_mpi_or_slurm();
    if (outer.rank == info.rank && outer.size == info.size &&
        (!has("LOCAL_RANK") || outer.local_rank == info.local_rank)) {
      info = outer;
      info.launcher = launcher_kind::torchrun;
    }
  }
  require(info.rank < info.size && info.local_rank < info.local_size,
          "environment: the launcher says rank ", info.rank, " of ", info.size, " and local rank ",
          info.local_rank, " of ", info.local_size);
  return info;
}

namespace detail {

/// Whether local ranks take GPUs round-robin: the launcher gives no local world size, and the job
/// has more ranks than this process sees GPUs.
inline bool assigns_gpus_round_robin(const launch_info& info, int visible) {
  return !info.local_size_known && visible < info.local_size && visible > 0;
}

/// Whether the scheduler hides the other ranks' GPUs from this process.
inline bool sees_only_own_gpus(const launch_info& info, int visible) {
  if (visible < info.local_size) return true;
  if (info.launcher != launcher_kind::slurm) return false;
  const auto mentions = [](const char* name, std::string_view part) {
    return environment(name).find(part) != std::string_view::npos;
  };
  if (mentions("SLURM_GPU_BIND", "none") || mentions("SLURM_TRES_BIND", "gpu:none")) return false;
  return !environment("SLURM_GPUS_PER_TASK").empty() || mentions("SLURM_TRES_PER_TASK", "gpu") ||
         mentions("SLURM_GPU_BIND", "per_task") || mentions("SLURM_TRES_BIND", "per_task");
}

/// The CUDA ordinal that `cuda:index` means to this rank, among the `visible` GPUs.
inline int gpu_index_for(const launch_info& info, int index, int visible) {
  if (assigns_gpus_round_robin(info, visible) && index < visible)
    return (info.local_rank % visible + index) % visible;
  return sees_only_own_gpus(info, visible) ? index : info.local_rank + index * info.local_size;
}

/// How many of the `visible` GPUs this rank can use without sharing one with another rank.
inline int gpus_per_rank(const launch_info& info, int visible) {
  if (assigns_gpus_round_robin(info, visible)) return 1;
  return sees_only_own_gpus(info, visible) ? visible : visible / info.local_size;
}

}  // namespace detail
}  // namespace berth
