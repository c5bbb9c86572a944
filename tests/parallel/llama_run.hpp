// Training steps of a decoder on made-up sequences, with the model's types erased.
#pragma once

#include <berth/detail/math/random.hpp>
#include <berth/models/costs.hpp>
#include <berth/models/decoder.hpp>
#include <berth/models/families/llama.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/clip.hpp>
#include <berth/optim/loss_scaler.hpp>
#include <berth/tensor/host.hpp>

#include <nlohmann/json.hpp>

#include <deque>
#include <support/test.hpp>

namespace testing {

/// Hidden states of `16 * scale` in 8 blocks, with these keys added to its config.json.
inline nlohmann::json llama_json(int scale, const nlohmann::json& more = nlohmann::json::object()) {
  nlohmann::json config{{"architectures", {"LlamaForCausalLM"}},
                        {"model_type", "llama"},
                        {"vocab_size", 125 * scale},
                        {"hidden_size", 16 * scale},
                        {"intermediate_size", 48 * scale},
                        {"num_hidden_layers", 8},
                        {"num_attention_heads", 4},
                        {"num_key_value_heads", 2}};
  config.update(more);
  return config;
}

/// The lengths of each micro-batch's sequences.
using row_lengths = std::vector<std::vector<std::int64_t>>;

/// Puts a square image into the first quarter of `ids`.
inline berth::row_image made_up_image(std::vector<std::int32_t>& ids,
                                      const berth::image_settings& model) {
  const auto across = static_cast<std::int64_t>(std::sqrt(std::ssize(ids) / 4));
  std::fill_n(ids.begin(), across * across, model.token);
  const std::int64_t side = across * model.side;
  auto pixels = std::make_shared<berth::image>(berth::image{{side, side}, {}});
  while (std::ssize(pixels->rgb) < 3 * side * side)
    pixels->rgb.push_back(static_cast<std::uint8_t>(pixels->rgb.size() % 251));
  return {{0, across, across}, [pixels] { return pixels; }};
}

/// Ids are below 100, and each sequence's first quarter has no labels. With `images`, it has an
/// image.
template <class D>
std::vector<berth::token_batch<D>> made_up_batches(
    const row_lengths& lengths, const std::optional<berth::image_settings>& images = {}) {
  std::vector<berth::token_batch<D>> batches;
  std::uint64_t seed = 0;
  std::int64_t counted = 0;
  for (const auto& part : lengths) {
    std::deque<std::vector<std::int32_t>> values;
    std::deque<berth::row_image> pictures;
    std::vector<berth::token_row> rows;
    std::vector<std::uint64_t> seeds;
    for (const std::int64_t length : part) {
      auto& ids = values.emplace_back();
      seeds.push_back(++seed);
      while (std::ssize(ids) < length)
        ids.push_back(
            static_cast<std::int32_t>(berth::detail::random_bits(seed, ids.size()) % 100));
      auto& labels = values.emplace_back(ids);
      std::fill_n(labels.begin(), length / 4, berth::ignored_label);
      rows.push_back({ids, labels});
      if (images) rows.back().images = {&pictures.emplace_back(made_up_image(ids, *images)), 1};
    }
    counted += batches.emplace_back(berth::pack_rows<D>(rows, seeds)).counted;
  }
  const auto divisor = berth::full<std::int64_t, D>({}, counted);
  for (auto& batch : batches) batch.n_items = divisor;
  return batches;
}

template <class D>
struct llama_run {
  berth::pipeline<berth::token_batch<D>, berth::tensor<float, D>> pipeline;
  berth::parameter_list parameters;
  std::optional<berth::image_settings> images{};

  berth::tensor<float, D> step(berth::adamw& optimizer, const row_lengths& lengths) const {
    const auto loss = pipeline.train(made_up_batches<D>(lengths, images));
    optimizer.step(isfinite(berth::clip_grad_norm<D>(parameters, 1)));
    optimizer.zero_grad();
    return loss;
  }
};

template <class T, class First, class... Rest>
llama_run<First> load_llama(const berth::decoder_weights<berth::llama_family>& weights,
                            const berth::decoder_options& options) {
  const berth::decoder<berth::llama_family, T, First, Rest...> model(weights, options);
  return {model.make_pipeline(), model.parameters()};
}

/// Plans a model, then loads and trains it, and checks each device's peak against its plan.
template <class T, class First, class... Rest, class Family>
void check_estimate(const std::string& name, const berth::decoder_weights<Family>& weights,
                    berth::decoder_options options, const row_lengths& lengths, double most_above) {
  using namespace berth;
  decoder_workload work{dtype_of<T>, First::kind, lengths.size()};
  for (const auto& batch : made_up_batches<First>(lengths, weights.config().images)) {
    work.tokens = std::max(work.tokens, batch.ids.size());
    work.counted = std::max(work.counted, batch.counted);
    work.longest = std::max(work.longest, std::ranges::max(batch.lengths));
    std::int64_t image_tokens = 0;
    for (const auto& each : batch.images) {
      work.image_tokens = std::max(work.image_tokens, image_tokens += each.place.tokens());
      work.largest_image = std::max(work.largest_image, each.place.tokens());
    }
  }
  work.devices = 1 + sizeof...(Rest);
  const split_plan plan =
      plan_split(decoder_costs(weights, options, work), plan_devices<First, Rest...>());
  options.blocks = plan.blocks();
  options.offload.group = plan.group;
  (reset_peak_memory<First>(), ..., reset_peak_memory<Rest>());
  const std::vector before{memory_usage<First>(), memory_usage<Rest>()...};
  const decoder<Family, T, First, Rest...> model(weights, options);
  const llama_run<First> run{model.make_pipeline(), model.parameters(), weights.config().images};
  adamw optimizer(run.parameters);
  run.step(optimizer, lengths);
  const std::vector after{memory_usage<First>(), memory_usage<Rest>()...};
  for (std::size_t d = 0; d < after.size(); ++d) {
    const double above = static_cast<double>(plan.devices[d].cost.bytes()) /
                         static_cast<double>(after[d].peak - before[d].in_use);
    INFO("estimate over peak: ", name, ", device ", d, " of ", after.size(), ": ", above);
    CHECK(above >= 1);
    if (options.blocks[d] > 0) CHECK(above <= most_above);
  }
}

}  // namespace testing
