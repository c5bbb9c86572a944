// The order in which a pipeline's devices work through the micro-batches.
#pragma once

#include <berth/base/detail/config.hpp>

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

namespace berth::detail {

struct stage_estimate {
  const void* place;  ///< stages with the same value share a device
  double cost;  ///< of a forward pass, in any unit; a backward pass is taken to cost twice that
};

struct scheduled_pass {
  std::size_t stage, micro_batch;
  bool backward;
  double start, end;
};

/// How many micro-batches a stage may have between their forward and backward passes.
inline std::size_t most_in_flight(std::size_t stage, std::size_t stages) { return stages - stage; }

/// Each stage runs forward passes up to `most_in_flight`, and then one backward, one forward. A
/// stage that took a backward pass early would later leave its successors without work. The step is
/// played through with the estimated costs, to interleave the stages that share a device.
///
/// The passes are in the order of their ends. That keeps each device's own order, puts each pass
/// after those it needs, and queues the copies into a device as their data becomes ready.
inline std::vector<scheduled_pass> schedule(const std::vector<stage_estimate>& stages,
                                            std::size_t micro_batches, bool with_backward) {
  const std::size_t count = stages.size();
  std::vector<std::vector<double>> forward_ends(count);
  std::vector<std::vector<double>> backward_ends(count);
  std::map<const void*, double> free_at;
  std::vector<scheduled_pass> order;
  std::vector<scheduled_pass> ready;
  while (true) {
    ready.clear();
    for (std::size_t s = 0; s < count; ++s) {
      const auto offer = [&](std::size_t micro_batch, bool backward, double input_at) {
        const double start = std::max(input_at, free_at[stages[s].place]);
        ready.push_back(
            {s, micro_batch, backward, start, start + stages[s].cost * (backward ? 2 : 1)});
      };
      const std::size_t next = forward_ends[s].size();
      const std::size_t oldest = backward_ends[s].size();
      // Without backward passes, a micro-batch is in flight until it leaves the last stage.
      const auto& left = with_backward ? backward_ends[s] : forward_ends.back();
      const std::size_t room = most_in_flight(s, count) + (with_backward ? 0 : 1);
      if (next < (s == 0 ? micro_batches : forward_ends[s - 1].size()) &&
          next - left.size() < room) {
        const double input_at = s == 0 ? 0 : forward_ends[s - 1][next];
        offer(next, false, next < room ? input_at : std::max(input_at, left[next - room]));
      }
      const bool full = next == micro_batches || next - oldest == room;
      const auto& after = s + 1 == count ? forward_ends[s] : backward_ends[s + 1];
      if (with_backward && full && oldest < after.size()) offer(oldest, true, after[oldest]);
    }
    if (ready.empty()) break;
    // Among equals the earlier stage goes first, or a busy tied head would starve the first stage.
    const scheduled_pass& first =
        *std::min_element(ready.begin(), ready.end(), [](const auto& a, const auto& b) {
          return std::pair(a.start, a.stage) < std::pair(b.start, b.stage);
        });
    (first.backward ? backward_ends : forward_ends)[first.stage].push_back(first.end);
    free_at[stages[first.stage].place] = first.end;
    const auto ends_sooner = [](const auto& a, const auto& b) { return a.end < b.end; };
    order.insert(std::upper_bound(order.begin(), order.end(), first, ends_sooner), first);
  }
  return order;
}

}  // namespace berth::detail
