// Makes this process the first of several ranks, whose collectives only take time.
#pragma once

#include <berth/parallel/transport.hpp>

#include <cstdlib>
#include <deque>

#include "timed_gpu.hpp"

namespace ledger {

// NOLINTBEGIN(concurrency-mt-unsafe): the ledger has one thread
/// The other ranks are taken to do the same work at the same time.
class timed_ranks {
 public:
  explicit timed_ranks(int ranks) {
    if (ranks == 1) return;
    for (const char* name : {"RANK", "LOCAL_RANK"}) setenv(name, "0", 1);
    for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE"})
      setenv(name, std::to_string(ranks).c_str(), 1);
    berth::detail::backend_of(berth::device_kind::gpu).transport.connect =
        [](berth::detail::device& place, const berth::launch_info& launch,
           const berth::rank_options&) -> berth::detail::connection& {
      static std::deque<ring> rings;
      return rings.emplace_back(place, launch.rank, launch.size);
    };
  }
  timed_ranks(const timed_ranks&) = delete;
  timed_ranks& operator=(const timed_ranks&) = delete;

  ~timed_ranks() {
    for (const char* name : {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"})
      unsetenv(name);
    berth::detail::transports().by_device.clear();
  }

 private:
  /// A ring over PCIe: a rank receives every other rank's piece, and twice for an all-reduce.
  struct ring final : berth::detail::connection {
    using connection::connection;

    void queue(berth::detail::collective call) override {
      const bool whole = call.kind == berth::detail::collective_kind::all_reduce;
      double bytes = 0;
      for (const auto& each : call.blocks)
        bytes += bytes_of(each.count, call.type) * (size() - 1) * (whole ? 2.0 / size() : 1);
      auto& gpu = static_cast<timed_gpu&>(place());
      gpu.received_bytes += bytes;
      gpu.launches.launch(berth::detail::stream_kind::collective,
                          bytes / host_bytes_per_second + seconds_per_launch);
    }
  };
};
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace ledger
