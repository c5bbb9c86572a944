// The cores and memory that this process may use.
#pragma once

#include <berth/base/launcher.hpp>

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>

namespace berth::detail {

/// The first two numbers of a small system file; 0 for those that are not there.
inline std::array<unsigned long long, 2> system_numbers(const char* path) {
  std::array<unsigned long long, 2> numbers{};
  if (std::FILE* file = std::fopen(path, "re")) {
    // "max", or anything else that is no number, means no limit.
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion)
    if (std::fscanf(file, "%llu %llu", numbers.data(), &numbers[1]) < 1) numbers = {};
    std::fclose(file);
  }
  return numbers;
}

/// Respects the affinity mask and a container's quota, and leaves the other ranks their share.
inline int usable_cores() {
  const int online = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  cpu_set_t mask;
  int cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : online;
  const int ranks = read_launcher().local_size;
  const auto [quota, period] = system_numbers("/sys/fs/cgroup/cpu.max");
  if (period != 0) cores = std::min(cores, static_cast<int>((quota + period - 1) / period) / ranks);
  return std::max(1, std::min(cores, online / ranks));
}

/// Physical memory, or a container's limit if that is lower.
inline std::size_t usable_memory() {
  const auto physical = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  const std::size_t limit = system_numbers("/sys/fs/cgroup/memory.max")[0];
  return limit != 0 ? std::min(physical, limit) : physical;
}

/// This rank's share of the memory that is free or reclaimable now, less a sixteenth. Pinned memory
/// cannot be swapped out, so taking more would make Linux kill a process.
inline std::size_t pinnable_memory() {
  std::size_t bytes = usable_memory();
  if (std::FILE* file = std::fopen("/proc/meminfo", "re")) {
    std::array<char, 128> line{};
    unsigned long long kibibytes = 0;
    while (std::fgets(line.data(), static_cast<int>(line.size()), file) != nullptr) {
      // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion)
      if (std::sscanf(line.data(), "MemAvailable: %llu", &kibibytes) == 1)
        bytes = std::min<std::size_t>(bytes, kibibytes << 10);
    }
    std::fclose(file);
  }
  return (bytes - bytes / 16) / static_cast<std::size_t>(read_launcher().local_size);
}

}  // namespace berth::detail
