// Times candidates against each other. They take turns, because clocks drift with heat and load.
#pragma once

#include <berth/tensor/binding.hpp>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

namespace benchmark {

struct candidate {
  std::string name;
  std::function<void()> run;
  std::function<void()> prepare{};  ///< before each run, and not timed
};

struct timing {
  std::string name;
  double seconds = 0;  ///< the median
  double least = 0, most = 0;
  std::size_t peak_bytes = 0;  ///< beyond what was in use before the run, on the first device
};

/// One run. A single device is timed in its own queue, several by the host's clock.
template <berth::Device First, berth::Device... Rest>
timing time_once(const candidate& entry) {
  using namespace berth;
  const auto drain = [] { (synchronize<First>(), ..., synchronize<Rest>()); };
  drain();
  if (entry.prepare) entry.prepare();
  reset_peak_memory<First>();
  const std::size_t before = memory_usage<First>().in_use;
  double seconds = 0;
  if constexpr (sizeof...(Rest) == 0) {
    auto& place = detail::device_for<First>();
    const auto start = place.record(detail::stream_kind::compute, true);
    entry.run();
    const auto end = place.record(detail::stream_kind::compute, true);
    drain();
    seconds = end->seconds() - start->seconds();
  } else {
    drain();
    const auto start = std::chrono::steady_clock::now();
    entry.run();
    drain();
    seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  return {entry.name, seconds, seconds, seconds, memory_usage<First>().peak - before};
}

/// Runs each candidate once to warm up, then `rounds` times in turn, on the devices `D`.
template <berth::Device... D>
std::vector<timing> take_turns(const std::vector<candidate>& candidates, int rounds = 9) {
  std::vector<std::vector<timing>> samples(candidates.size());
  for (const candidate& entry : candidates) time_once<D...>(entry);
  for (int round = 0; round < std::max(rounds, 1); ++round) {
    for (std::size_t i = 0; i < candidates.size(); ++i)
      samples[i].push_back(time_once<D...>(candidates[i]));
  }
  std::vector<timing> medians;
  for (auto& runs : samples) {
    std::ranges::sort(runs, {}, &timing::seconds);
    timing& median = medians.emplace_back(runs[runs.size() / 2]);
    median.least = runs.front().seconds;
    median.most = runs.back().seconds;
  }
  return medians;
}

/// A line a candidate, with its time as a multiple of the first's, which is the floor.
inline void print(const std::string& title, const std::vector<timing>& timings) {
  std::puts(title.c_str());
  for (const timing& entry : timings) {
    std::printf("  %-32s %10.3f ms %6.2f x %8.1f MiB   (%.3f to %.3f ms)\n", entry.name.c_str(),
                1e3 * entry.seconds, entry.seconds / timings[0].seconds,
                static_cast<double>(entry.peak_bytes) / (1 << 20), 1e3 * entry.least,
                1e3 * entry.most);
  }
  std::fflush(stdout);
}

}  // namespace benchmark
