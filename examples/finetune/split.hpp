// Which blocks go on which device.
#pragma once

#include "job.hpp"

namespace finetune {

/// Sets `work.model.blocks`, and prints what sits where.
inline void choose_split(job& work, berth::dtype type, const std::vector<std::string>& devices) {
  const berth::llama_config& config = work.weights.config();
  const auto count = std::ssize(devices);
  std::int64_t first = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t blocks = config.blocks / count + (i < config.blocks % count ? 1 : 0);
    work.model.blocks.push_back(blocks);
    work.out() << devices[static_cast<std::size_t>(i)] << ": " << (i == 0 ? "embedding, " : "")
               << blocks << " blocks from " << first
               << (i == (config.tied ? 0 : count - 1) ? ", head" : "") << ", in " << to_string(type)
               << '\n';
    first += blocks;
  }
}

}  // namespace finetune
