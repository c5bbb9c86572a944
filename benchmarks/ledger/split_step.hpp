// Plans and counts a LoRA step of a model that is split over GPUs, from its config.json alone.
#pragma once

#include <berth/models/costs.hpp>
#include <berth/models/decoder.hpp>
#include <berth/models/families.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/clip.hpp>

#include <nlohmann/json.hpp>

#include "timed_gpu.hpp"

namespace ledger {

inline nlohmann::json qwen3_235b() {
  return {{"model_type", "qwen3_moe"},     {"vocab_size", 151936},     {"hidden_size", 4096},
          {"intermediate_size", 12288},    {"num_hidden_layers", 94},  {"num_attention_heads", 64},
          {"num_key_value_heads", 4},      {"head_dim", 128},          {"num_experts", 128},
          {"moe_intermediate_size", 1536}, {"num_experts_per_tok", 8}, {"norm_topk_prob", true}};
}

inline nlohmann::json qwen2_5_vl_3b() {
  return {{"model_type", "qwen2_5_vl"},
          {"vocab_size", 151936},
          {"hidden_size", 2048},
          {"intermediate_size", 11008},
          {"num_hidden_layers", 36},
          {"num_attention_heads", 16},
          {"num_key_value_heads", 2},
          {"tie_word_embeddings", true},
          {"vision_config", {{"hidden_size", 1280}, {"out_hidden_size", 2048}}}};
}

/// The adapters have rank 16.
struct split_case {
  nlohmann::json config;
  std::optional<berth::quant_format> format = berth::quant_format::nf4;
  std::vector<std::string> targets = berth::lora_options::all_projections();
  int capability = 90;
  std::size_t gpu_bytes = 80'000'000'000;
  std::size_t micro_batches = 32;
  i64 rows = 4, length = 2048;  ///< in a micro-batch
  i64 image_side = 0;           ///< in tokens, of the square image that opens each sequence
  bool recompute = true, split_head = false;
  double link_bytes_per_second = HUGE_VAL;
  berth::offload_options offload{};
};

struct split_count {
  account busiest;
  double peak_bytes = 0;  ///< of the fullest GPU
  nlohmann::json more;
};

template <class T, class First, class... Rest>
split_count count_split_step(const split_case& chosen) {
  using namespace berth;
  const i64 tokens = chosen.rows * chosen.length, image = chosen.image_side * chosen.image_side;
  const std::size_t micro_batches = chosen.micro_batches;
  const std::vector gpus{&static_cast<timed_gpu&>(detail::device_for<First>()),
                         &static_cast<timed_gpu&>(detail::device_for<Rest>())...};
  const decoder_weights<any_family> weights(chosen.config, 1, chosen.format);
  decoder_options options{.lora = lora_options{.targets = chosen.targets},
                          .recompute = chosen.recompute,
                          .split_head = chosen.split_head,
                          .offload = chosen.offload};
  const decoder_workload work{.type = dtype_of<T>,
                              .kind = First::kind,
                              .micro_batches = micro_batches,
                              .tokens = tokens,
                              .longest = chosen.length,
                              .image_tokens = chosen.rows * image,
                              .largest_image = image,
                              .devices = gpus.size()};
  auto devices = plan_devices<First, Rest...>({chosen.gpu_bytes});
  for (plan_device& each : devices)
    each.host_limit = plan_device{}.host_limit;  // not this machine's
  const split_plan plan = plan_split(decoder_costs(weights, options, work), devices);
  options.blocks = plan.blocks();
  options.offload.group = plan.group;
  for (timed_gpu* target : gpus) {
    target->reset_peak();
    target->link_bytes_per_second = chosen.link_bytes_per_second;
  }

  const decoder<any_family, T, First, Rest...> model(weights, options);
  const auto passes = model.make_pipeline();
  adamw optimizer(model.parameters());
  std::vector<std::int32_t> ids(static_cast<std::size_t>(chosen.length));
  std::vector<row_image> images;
  if (const auto& settings = weights.config().images) {
    const i64 side = chosen.image_side * settings->side;
    auto pixels = std::make_shared<const berth::image>(
        image_size{side, side},
        std::vector<std::uint8_t>(static_cast<std::size_t>(3 * side * side)));
    images.push_back({{0, chosen.image_side, chosen.image_side}, [pixels] { return pixels; }});
    std::fill_n(ids.begin(), image, settings->token);
  }
  const std::vector<token_row> rows(static_cast<std::size_t>(chosen.rows), {ids, ids, {}, images});
  const auto time_when_idle = [&] {
    for (timed_gpu* target : gpus) target->launches.drain();
    return launch_queue::host_time;
  };
  double seconds = 0;
  // The first step also has attention's self-check, which waits.
  for (const std::size_t count : {std::size_t{1}, micro_batches}) {
    for (timed_gpu* target : gpus) target->start(chosen.capability);
    const double start = time_when_idle();
    std::vector<token_batch<First>> batches(count);
    for (auto& batch : batches) batch = pack_rows<First>(rows);
    const router_watch routers(1e-9F);
    passes.train(batches);
    clip_grad_norm<First>(model.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
    seconds = time_when_idle() - start;
  }

  split_count out;
  double busy = 0;
  i64 waits = 0;
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    const double own = gpus[i]->counted().all.seconds;
    const auto peak = static_cast<double>(gpus[i]->memory().peak);
    if (own > out.busiest.all.seconds) out.busiest = gpus[i]->counted();
    out.peak_bytes = std::max(out.peak_bytes, peak);
    out.more["peak_gb"].push_back(std::round(peak / 1e8) / 10);
    out.more["planned_gb"].push_back(
        std::round(static_cast<double>(plan.devices[i].cost.bytes()) / 1e8) / 10);
    busy += gpus[i]->computing_seconds;
    gpus[i]->link_bytes_per_second = HUGE_VAL;
    waits += gpus[i]->host_waits;
  }
  out.more.update({{"blocks", options.blocks},
                   {"step_seconds", seconds},
                   {"busy_share", busy / seconds / static_cast<double>(gpus.size())},
                   {"host_waits", waits}});
  if (const std::size_t offloaded = plan.host.cost.bytes(); offloaded > 0) {
    out.more.update({{"host_gib", static_cast<double>(offloaded) / (1 << 30)},
                     {"copied_gb", gpus[0]->host_bytes / 1e9},
                     {"group", plan.group}});
  }
  if (const i64 routed = tokens * chosen.config.value("num_experts_per_tok", 0); routed > 0) {
    out.more["padding_share"] =
        1 - static_cast<double>(routed) / static_cast<double>(gpus[0]->expert_rows);
  }
  return out;
}

}  // namespace ledger
