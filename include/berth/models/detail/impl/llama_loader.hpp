// Checking the options of a Llama before it is loaded.
#pragma once

#include <berth/io/detail/file.hpp>
#include <berth/models/llama_loader.hpp>

#include <numeric>

namespace berth::detail {

BERTH_OUT_OF_LINE llama_loader::llama_loader(const llama_weights& weights, llama_options options,
                                             std::size_t devices)
    : weights_(&weights), options_(std::move(options)) {
  const i64 blocks = config().blocks;
  const auto count = static_cast<i64>(devices);
  if (options_.blocks.empty()) {
    for (i64 i = 0; i < count; ++i)
      options_.blocks.push_back(blocks / count + (i < blocks % count ? 1 : 0));
  }
  require(options_.blocks.size() == devices && first_block(devices) == blocks &&
              *std::min_element(options_.blocks.begin(), options_.blocks.end()) >= 0,
          "llama: the split has ", options_.blocks.size(), " parts with ",
          first_block(options_.blocks.size()), " blocks, but there are ", devices, " devices and ",
          blocks, " blocks");
  if (options_.adapter != nullptr) {
    const lora_options& stored = options_.adapter->options();
    options_.lora = with_rank(options_.lora.value_or(stored), stored.rank);
  }
  require(!options_.full || !options_.lora, "llama: train either all weights or an adapter");
  for (const auto& [name, extents] : config().tensor_shapes()) {
    require(!options_.full || !weights.is_quantized(name), "llama: ", name,
            " is quantized and cannot be trained; train an adapter");
  }
  if (options_.lora) check_targets(*options_.lora);
}

BERTH_OUT_OF_LINE i64 llama_loader::first_block(std::size_t device) const {
  return std::accumulate(options_.blocks.data(), options_.blocks.data() + device, i64{0});
}

BERTH_OUT_OF_LINE void llama_loader::check_targets(const lora_options& chosen) const {
  require(!chosen.targets.empty(), "llama: the adapter has no target modules");
  require(chosen.dropout >= 0 && chosen.dropout < 1, "llama: the adapter's dropout ",
          chosen.dropout, " is not at least 0 and below 1");
  std::vector<std::string> adapted;
  for (i64 block = 0; block < config().blocks; ++block) {
    for (const auto& [name, extents] : config().linear_shapes()) {
      const std::string module = text(llama_config::block_name(block), ".", name);
      if (!chosen.covers(module)) continue;
      if (options_.adapter != nullptr) options_.adapter->require_module(module, extents);
      adapted.push_back(module);
    }
  }
  for (const auto& names :
       {chosen.targets,
        options_.adapter != nullptr ? options_.adapter->modules() : std::vector<std::string>{}}) {
    for (const std::string& target : names) {
      require(std::any_of(
                  adapted.begin(), adapted.end(),
                  [&](const std::string& module) { return lora_options::matches(target, module); }),
              "llama: the adapter's module '", printable(target),
              "' is not among this model's targets; berth adapts q_proj, k_proj, v_proj, o_proj, "
              "gate_proj, up_proj and down_proj of its ",
              config().blocks, " blocks");
    }
  }
}

}  // namespace berth::detail
