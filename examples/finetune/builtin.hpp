// The model and the text that `finetune` trains when it is given neither.
#pragma once

#include <berth/io/dataset.hpp>

#include <string_view>

namespace finetune::builtin {

/// A Llama over bytes.
inline nlohmann::json config() {
  return nlohmann::json::parse(R"({
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 256,
    "hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 512, "rms_norm_eps": 1e-5,
    "tie_word_embeddings": true})");
}

inline constexpr std::int64_t steps = 150;
inline constexpr double rate = 2e-3;

inline constexpr std::string_view text =
    "A berth is a ship's assigned place. Before a ship comes in, the harbour office looks at her "
    "length, her draught and her cargo, and gives her a berth that fits. The number is written in "
    "the book, and from then on everyone knows where she is. The pilot takes her there, the crane "
    "waits for her there, and the lorries come for her cargo there. Nobody has to ask. "
    "Cargo does not move from one berth to another by itself. If a crate on the north quay is "
    "wanted on the south quay, someone writes an order, a cart is sent, and the crate is carried "
    "across. It takes a little time, and the time is written in the book as well. A harbour where "
    "crates wander on their own is a harbour where crates are lost. "
    "When the work is heavy, it is shared between the quays. The first quay unloads and sorts, the "
    "second quay weighs and packs. If the second quay waited for the whole cargo, it would stand "
    "idle all morning, and the first would stand idle all afternoon. So the cargo goes over in "
    "small loads, and while the second quay packs one load, the first is already sorting the next. "
    "In the evening the tallies come back along the same road, from the second quay to the first. "
    "Each quay corrects its own book, and no quay writes in the book of another. Then the tide "
    "turns, the ship leaves her berth, and the harbour office gives the place to the next ship.";

/// Overlapping windows of the text.
inline berth::token_dataset data(berth::dataset_options options) {
  constexpr std::size_t window = 64;
  const std::vector<std::int32_t> bytes(text.begin(), text.end());
  berth::token_dataset rows(options);
  for (std::size_t start = 0; start + window <= bytes.size(); start += 4) {
    const std::span<const std::int32_t> row(bytes.data() + start, window);
    rows.add({row, row});
  }
  return rows;
}

}  // namespace finetune::builtin
