// Plans and counts a LoRA step of Qwen3-235B-A22B on eight cards, from its config.json alone.
#pragma once

#include <berth/models/costs.hpp>
#include <berth/models/decoder.hpp>
#include <berth/models/families/qwen3_moe.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/clip.hpp>
#include <berth/parallel/detail/schedule.hpp>

#include <nlohmann/json.hpp>

#include "counting_device.hpp"

namespace ledger {

inline nlohmann::json qwen3_235b() {
  return {{"model_type", "qwen3_moe"},     {"vocab_size", 151936},     {"hidden_size", 4096},
          {"intermediate_size", 12288},    {"num_hidden_layers", 94},  {"num_attention_heads", 64},
          {"num_key_value_heads", 4},      {"head_dim", 128},          {"num_experts", 128},
          {"moe_intermediate_size", 1536}, {"num_experts_per_tok", 8}, {"norm_topk_prob", true}};
}

struct experts_count {
  account busiest;
  double peak_bytes = 0;  ///< of the fullest card
  nlohmann::json more;
};

/// The adapters have rank 16, and blocks are recomputed. Each micro-batch has four rows of 2,048.
template <class First, class... Rest>
experts_count count_experts(berth::quant_format format, const std::vector<std::string>& targets) {
  using namespace berth;
  constexpr i64 tokens = 8192, length = 2048;
  constexpr std::size_t micro_batches = 32;
  const std::vector cards{&static_cast<counting_device&>(detail::device_for<First>()),
                          &static_cast<counting_device&>(detail::device_for<Rest>())...};
  const decoder_weights<qwen3_moe> weights(qwen3_235b(), 1, format);
  decoder_options options{.lora = lora_options{.targets = targets}, .recompute = true};
  const split_plan plan =
      plan_split(decoder_costs(weights, options,
                               {dtype::bf16, First::kind, micro_batches, tokens, tokens, length}),
                 plan_devices<First, Rest...>({80'000'000'000}));
  options.blocks = plan.blocks();
  for (counting_device* card : cards) card->reset_peak();

  const decoder<qwen3_moe, bf16, First, Rest...> model(weights, options);
  const auto passes = model.make_pipeline();
  adamw optimizer(model.parameters());
  const std::vector<std::int32_t> ids(length);
  const std::vector<token_row> rows(tokens / length, {ids, ids});
  // The first step also has attention's trial, which waits.
  for (const std::size_t count : {std::size_t{1}, micro_batches}) {
    for (counting_device* card : cards) card->start(90);
    std::vector<token_batch<First>> batches(count);
    for (auto& batch : batches) batch = pack_rows<First>(rows);
    const router_watch routers(1e-9F);
    passes.train(batches);
    clip_grad_norm<First>(model.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
  }

  experts_count out;
  std::vector<detail::stage_estimate> stages;
  double busy = 0;
  i64 waits = 0;
  for (std::size_t i = 0; i < cards.size(); ++i) {
    const double seconds = cards[i]->counted().all.seconds;
    const auto peak = static_cast<double>(cards[i]->memory().peak);
    if (seconds > out.busiest.all.seconds) out.busiest = cards[i]->counted();
    out.peak_bytes = std::max(out.peak_bytes, peak);
    out.more["peak_gb"].push_back(std::round(peak / 1e8) / 10);
    out.more["planned_gb"].push_back(
        std::round(static_cast<double>(plan.devices[i].cost.bytes()) / 1e8) / 10);
    stages.push_back({cards[i], seconds / 3 / micro_batches});
    busy += seconds;
    waits += cards[i]->host_waits;
  }
  const double seconds = detail::schedule(stages, micro_batches, true).back().end;
  out.more.update({{"blocks", options.blocks},
                   {"step_seconds", seconds},
                   {"busy_share", busy / seconds / static_cast<double>(cards.size())},
                   {"padding_share", 1 - 8.0 * tokens / static_cast<double>(cards[0]->expert_rows)},
                   {"host_waits", waits}});
  return out;
}

}  // namespace ledger
