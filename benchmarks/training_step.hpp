// A whole LoRA step on random weights at a real model's shape, as `step` times it and `ledger`
// counts it: forward, backward, clipping and AdamW.
#pragma once

#include <berth/detail/math/random.hpp>
#include <berth/models/decoder.hpp>
#include <berth/models/families.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/clip.hpp>

#include <nlohmann/json.hpp>

#include <numeric>

namespace benchmark {

struct step_case {
  std::string name, title;
  nlohmann::json config;
  std::optional<berth::quant_format> quantize{};
  bool recompute = false;
  double dropout = 0;
  std::vector<std::int64_t> lengths{2048, 2048, 2048, 2048};
  bool full = false;  ///< every weight is trained, and there are no adapters
  std::vector<std::string> targets = berth::lora_options::all_projections();

  std::int64_t tokens() const {
    return std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0});
  }
};

inline nlohmann::json llama_shape(int vocabulary, int hidden, int intermediate, int blocks,
                                  int heads, int shared, bool tied) {
  return {{"model_type", "llama"},         {"vocab_size", vocabulary},
          {"hidden_size", hidden},         {"intermediate_size", intermediate},
          {"num_hidden_layers", blocks},   {"num_attention_heads", heads},
          {"num_key_value_heads", shared}, {"tie_word_embeddings", tied}};
}

inline nlohmann::json llama_8b() { return llama_shape(128256, 4096, 14336, 32, 32, 8, false); }
inline nlohmann::json llama_70b() { return llama_shape(128256, 8192, 28672, 80, 64, 8, false); }

/// The cases that are both timed on a GPU and counted.
inline std::vector<step_case> gpu_cases() {
  return {{"1b", "Llama-3.2-1B, bf16", llama_shape(128256, 2048, 8192, 16, 32, 8, true)},
          {"8b", "Llama-3.1-8B, bf16", llama_8b()},
          {.name = "8b-nf4",
           .title = "Llama-3.1-8B, NF4",
           .config = llama_8b(),
           .quantize = berth::quant_format::nf4},
          {.name = "8b-nf4-recomputed",
           .title = "Llama-3.1-8B, NF4, blocks recomputed",
           .config = llama_8b(),
           .quantize = berth::quant_format::nf4_double,
           .recompute = true}};
}

/// The model, with adapters of rank 16, and its batch.
template <class T, class D>
class training_step {
 public:
  explicit training_step(const step_case& chosen)
      : model_({chosen.config, 1, chosen.quantize},
               {.lora = chosen.full ? std::nullopt
                                    : std::optional(berth::lora_options{.dropout = chosen.dropout,
                                                                        .targets = chosen.targets}),
                .full = chosen.full,
                .recompute = chosen.recompute}),
        ids_(static_cast<std::size_t>(chosen.tokens())) {
    const auto vocabulary = static_cast<std::uint64_t>(model_.config().vocabulary);
    for (std::size_t i = 0; i < ids_.size(); ++i)
      ids_[i] = static_cast<std::int32_t>(berth::detail::random_bits(2, i) % vocabulary);
    auto first = ids_.begin();
    for (const std::int64_t length : chosen.lengths) {
      rows_.push_back({{first, first + length}, {first, first + length}});
      if (chosen.dropout > 0) seeds_.push_back(rows_.size());
      first += length;
    }
  }

  const berth::decoder_config& config() const { return model_.config(); }

  /// Queues one step, and returns its loss.
  berth::tensor<float, D> operator()() {
    const auto loss = passes_.train({berth::pack_rows<D>(rows_, seeds_)});
    berth::clip_grad_norm<D>(model_.parameters(), 1);
    optimizer_.step();
    optimizer_.zero_grad();
    return loss;
  }

 private:
  berth::decoder<berth::any_family, T, D> model_;
  berth::pipeline<berth::token_batch<D>, berth::tensor<float, D>> passes_ = model_.make_pipeline();
  berth::adamw optimizer_{model_.parameters()};
  std::vector<std::int32_t> ids_;
  std::vector<berth::token_row> rows_;
  std::vector<std::uint64_t> seeds_;
};

}  // namespace benchmark
