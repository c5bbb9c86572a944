// The order in which a pipeline's devices work through the micro-batches.
#pragma once

#include <berth/base/config.hpp>

#include <algorithm>
#include <map>
#include <tuple>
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

/// Plays the step through with the estimated costs: a free device takes a backward pass if one is
/// ready, else a forward pass within `most_in_flight`. With a device to each stage, that is the
/// one-forward-one-backward schedule. Queues are in order, so issuing the passes by their start
/// gives every device its own order, and each pass comes after those it needs.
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
      const std::size_t done = with_backward ? oldest : forward_ends.back().size();
      if (next < (s == 0 ? micro_batches : forward_ends[s - 1].size()) &&
          next - done < most_in_flight(s, count) + (with_backward ? 0 : 1)) {
        offer(next, false, s == 0 ? 0 : forward_ends[s - 1][next]);
      }
      const auto& after = s + 1 == count ? forward_ends[s] : backward_ends[s + 1];
      if (with_backward && oldest < after.size()) offer(oldest, true, after[oldest]);
    }
    if (ready.empty()) return order;
    // Among equals the later stage goes first: a tied head holds up every other device.
    const scheduled_pass& first =
        *std::min_element(ready.begin(), ready.end(), [](const auto& a, const auto& b) {
          return std::tuple(a.start, b.stage, b.backward) <
                 std::tuple(b.start, a.stage, a.backward);
        });
    (first.backward ? backward_ends : forward_ends)[first.stage].push_back(first.end);
    free_at[stages[first.stage].place] = first.end;
    order.push_back(first);
  }
}

}  // namespace berth::detail
