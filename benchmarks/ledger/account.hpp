// What a launch costs by calculation, and the sums of that by kind of work.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>

namespace ledger {

// An H100, at the rates that its large GEMMs and copies reach.
inline constexpr double tensor_flops_per_second = 740e12;
inline constexpr double plain_flops_per_second = 50e12;
inline constexpr double bytes_per_second = 2.8e12;
inline constexpr double host_bytes_per_second = 25e9;  ///< PCIe 4.0, one direction at a time
inline constexpr double seconds_per_launch = 2e-6;
inline constexpr std::int64_t multiprocessors = 132;
/// Of one multiprocessor, which issues at most four a cycle, at 1.98 GHz.
inline constexpr double warp_instructions_per_second = 4 * 1.98e9;

/// One launch.
struct work {
  double bytes = 0;          ///< read and written
  double tensor_flops = 0;   ///< of GEMMs on tensor cores
  double plain_flops = 0;    ///< of GEMMs in any other kernel
  double least_seconds = 0;  ///< where a measurement is known
  double instructions = 0;   ///< of all warps, where the kernel's machine code has been counted
  std::int64_t blocks = 0;   ///< 0 for a library's call

  /// A multiprocessor without a block issues none.
  double instruction_seconds() const {
    const auto busy = static_cast<double>(std::clamp<std::int64_t>(blocks, 1, multiprocessors));
    return instructions / (busy * warp_instructions_per_second);
  }

  /// Whether more than a tenth of the multiprocessors get no block.
  bool underfills() const { return blocks > 0 && 10 * blocks < 9 * multiprocessors; }

  double seconds() const {
    const double computing =
        tensor_flops / tensor_flops_per_second + plain_flops / plain_flops_per_second;
    return std::max({computing, bytes / bytes_per_second, instruction_seconds(), least_seconds}) +
           seconds_per_launch;
  }
};

struct total {
  std::int64_t launches = 0, underfilled = 0;
  double bytes = 0, flops = 0, instruction_seconds = 0, seconds = 0;

  void add(const work& launch) {
    ++launches;
    underfilled += launch.underfills() ? 1 : 0;
    bytes += launch.bytes;
    flops += launch.tensor_flops + launch.plain_flops;
    instruction_seconds += launch.instruction_seconds();
    seconds += launch.seconds();
  }
};

enum class kind : std::uint8_t { base, lora, elementwise, dequantizing, attention, loss };
inline constexpr std::array kind_names{"base GEMMs",   "LoRA",      "element-wise",
                                       "dequantizing", "attention", "loss"};

struct account {
  total all;
  std::array<total, kind_names.size()> by_kind;
  std::array<std::map<std::string, total>, kind_names.size()> by_launch;

  void add(kind which, const std::string& name, const work& launch) {
    const auto index = static_cast<std::size_t>(which);
    for (total* sum : {&all, &by_kind[index], &by_launch[index][name]}) sum->add(launch);
  }
};

}  // namespace ledger
