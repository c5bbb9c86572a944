// Simulating the 1F1B schedule, and ordering its submissions.
#pragma once

#include <berth/parallel/detail/schedule.hpp>

#include <algorithm>
#include <map>
#include <utility>

namespace berth::detail {

/// Simulates 1F1B with the estimated costs. Of the passes that can start soonest, that of the
/// earliest stage goes first, or with `later_first` that of the latest.
BERTH_LAZY inline std::vector<scheduled_pass> simulate_1f1b(
    const std::vector<stage_estimate>& stages, std::size_t micro_batches, bool with_backward,
    bool later_first) {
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
        ready.push_back({s, micro_batch, backward, start, start + stages[s].costs.of(backward)});
      };
      const std::size_t next = forward_ends[s].size();
      const std::size_t oldest = backward_ends[s].size();
      // Without backward passes, a micro-batch is in flight until it leaves the last stage.
      const auto& left = with_backward ? backward_ends[s] : forward_ends.back();
      const std::size_t limit = max_in_flight(s, count) + (with_backward ? 0 : 1);
      if (next < (s == 0 ? micro_batches : forward_ends[s - 1].size()) &&
          next - left.size() < limit) {
        const double input_at = s == 0 ? 0 : forward_ends[s - 1][next];
        offer(next, false, next < limit ? input_at : std::max(input_at, left[next - limit]));
      }
      const bool full = next == micro_batches || next - oldest == limit;
      const auto& after = s + 1 == count ? forward_ends[s] : backward_ends[s + 1];
      if (with_backward && full && oldest < after.size()) offer(oldest, true, after[oldest]);
    }
    if (ready.empty()) break;
    const scheduled_pass& first =
        *std::min_element(ready.begin(), ready.end(), [&](const auto& a, const auto& b) {
          if (a.start != b.start) return a.start < b.start;
          return later_first ? a.stage > b.stage : a.stage < b.stage;
        });
    (first.backward ? backward_ends : forward_ends)[first.stage].push_back(first.end);
    free_at[stages[first.stage].place] = first.end;
    const auto ends_sooner = [](const auto& a, const auto& b) { return a.end < b.end; };
    order.insert(std::upper_bound(order.begin(), order.end(), first, ends_sooner), first);
  }
  return order;
}

/// Round `m` ends with the last stage's turn for micro-batch `m`. Every other stage before it does
/// its forward pass first, so that a micro-batch advances two stages in a round. The one next to it
/// does so, which leaves time for the copies to the collective stage and back.
BERTH_LAZY inline std::vector<scheduled_pass> interlaced_order(
    const std::vector<stage_estimate>& stages, std::size_t micro_batches, bool with_backward) {
  enum slot : std::uint8_t { early, late, together };
  std::multimap<std::pair<std::ptrdiff_t, slot>, scheduled_pass> by_round;
  const std::size_t last = stages.size() - 1;
  const auto lead_of = [&](std::ptrdiff_t depth) {
    return with_backward ? (depth + 1) / 2 : depth;
  };
  for (std::size_t m = 0; m < micro_batches; ++m) {
    const auto round = static_cast<std::ptrdiff_t>(m);
    for (std::size_t s = 0; s <= last; ++s) {
      const auto add = [&](bool backward, std::ptrdiff_t rounds_later, slot when) {
        if (backward && !with_backward) return;
        by_round.emplace(std::pair(round + rounds_later, when),
                         scheduled_pass{s, m, backward, 0, 0});
      };
      const auto depth = static_cast<std::ptrdiff_t>(last - s) - 1;
      if (s == last) {
        add(false, 0, together);
        add(true, 0, together);
      } else if (stages[s].collective) {
        add(false, -lead_of(depth - 1) - 1, together);
        add(true, depth, together);
      } else {
        add(false, -lead_of(depth), depth % 2 == 0 ? early : late);
        add(true, depth + 1, depth % 2 == 0 ? late : early);
      }
    }
  }
  std::vector<scheduled_pass> order;
  order.reserve(by_round.size());
  for (const auto& entry : by_round) order.push_back(entry.second);
  return order;
}

/// Starts each pass as soon as its devices and its micro-batch are free.
BERTH_LAZY inline std::vector<scheduled_pass> schedule_interlaced(
    const std::vector<stage_estimate>& stages, std::size_t micro_batches, bool with_backward) {
  std::vector<scheduled_pass> order = interlaced_order(stages, micro_batches, with_backward);
  std::vector<double> ready_at(micro_batches);
  std::map<const void*, double> free_at;
  double latest = 0, all_free_at = 0;
  for (scheduled_pass& pass : order) {
    const stage_estimate& stage = stages[pass.stage];
    pass.start = stage.collective
                     ? latest
                     : std::max({ready_at[pass.micro_batch], free_at[stage.place], all_free_at});
    pass.end = pass.start + stage.costs.of(pass.backward);
    ready_at[pass.micro_batch] = (stage.collective ? all_free_at : free_at[stage.place]) = pass.end;
    latest = std::max(latest, pass.end);
  }
  return order;
}

BERTH_OUT_OF_LINE std::vector<scheduled_pass> schedule_1f1b(
    const std::vector<stage_estimate>& stages, std::size_t micro_batches, bool with_backward) {
  if (!stages.empty() && stages.back().collective)
    return schedule_interlaced(stages, micro_batches, with_backward);
  auto earlier_first = simulate_1f1b(stages, micro_batches, with_backward, false);
  auto later_first = simulate_1f1b(stages, micro_batches, with_backward, true);
  if (!later_first.empty() && later_first.back().end < earlier_first.back().end) return later_first;
  return earlier_first;
}

BERTH_OUT_OF_LINE std::vector<submission> submissions(
    const std::vector<scheduled_pass>& passes,
    const std::vector<std::vector<step_estimate>>& steps) {
  std::multimap<double, submission> by_time;  // ties keep the schedule's order
  for (const scheduled_pass& pass : passes) {
    const std::vector<step_estimate>& own = steps[pass.stage];
    double start = pass.start;
    bool first = true;
    for (std::size_t i = 0; i < own.size(); ++i) {
      const std::size_t step = pass.backward ? own.size() - 1 - i : i;
      const std::size_t pieces = pass.backward ? own[step].backward_pieces : 1;
      const double length = own[step].costs.of(pass.backward) / static_cast<double>(pieces);
      for (std::size_t left = pieces; left-- > 0; start += length) {
        const bool last = i + 1 == own.size() && left == 0;
        by_time.emplace(last ? pass.end : std::min(start + length / 2, pass.end),
                        submission{pass.stage, pass.micro_batch, pass.backward, step, left,
                                   std::exchange(first, false), last});
      }
    }
  }
  std::vector<submission> order;
  order.reserve(by_time.size());
  for (const auto& entry : by_time) order.push_back(entry.second);
  return order;
}

BERTH_OUT_OF_LINE std::vector<submission> in_groups(const std::vector<submission>& order,
                                                    std::size_t group, std::size_t micro_batches) {
  std::vector<submission> all;
  for (submission each : order) {
    const std::size_t end = std::min((each.micro_batch + 1) * group, micro_batches);
    for (each.micro_batch *= group; each.micro_batch < end; ++each.micro_batch) all.push_back(each);
  }
  return all;
}

}  // namespace berth::detail
