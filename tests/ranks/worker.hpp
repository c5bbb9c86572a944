// What the worker checks with, and the checks that depend on the transports it is linked to.
#pragma once

#include <berth/base/device.hpp>

#include <filesystem>
#include <fstream>
#include <thread>

#define EXPECT(...) \
  berth::detail::require((__VA_ARGS__), __FILE__, ":", __LINE__, ": not ", #__VA_ARGS__)

template <class Work>
bool throws(Work work, const char* words) {
  try {
    work();
  } catch (const std::exception& error) {
    return std::string_view(error.what()).find(words) != std::string_view::npos;
  }
  return false;
}

inline void touch(const std::filesystem::path& path) { std::ofstream(path).put('\n'); }

inline void await_file(const std::filesystem::path& path) {
  while (!std::filesystem::exists(path)) std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

void check_adoption(berth::cpu<0> tag);

/// Does nothing unless an NCCL is linked.
void check_adoption(berth::gpu<0> tag);

/// Adopts two ranks of one NCCL communicator, on gpu<0> and gpu<1>. Does nothing without an NCCL.
void adopt_two_ranks();

/// Memory, results, host waits and refusals of a decoder with `shard_weights`.
void check_sharding(berth::cpu<0> tag);
void check_sharding(berth::gpu<0> tag);

/// That each rank reads only its share of this checkpoint.
void check_sharded_reading(const std::filesystem::path& folder);

/// Is 0 unless the simulator is linked.
long waits_so_far();
