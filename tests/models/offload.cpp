// A decoder whose weights and activations are in host memory, against one that keeps them resident.
#include <berth/detail/backend/host_copy.hpp>
#include <berth/models/families.hpp>
#include <berth/models/generate.hpp>
#include <berth/optim/sgd.hpp>

#include <parallel/llama_run.hpp>
#include <support/families.hpp>

using namespace berth;
using namespace testing;

namespace {

/// Tiles of 5 tokens are uneven, and cut through sequences.
constexpr offload_options both{.weights = true, .activations = true, .group = 2, .tile_tokens = 5};

/// The loss and all gradients of the second step, when no adapter's B is zero any more.
template <class D, class... Rest>
std::vector<double> second_step(const decoder_weights<any_family>& weights,
                                const decoder_options& options) {
  const decoder<any_family, float, D, Rest...> model(weights, options);
  const auto passes = model.make_pipeline();
  const auto batches = made_up_batches<D>({{9, 3}, {1}, {7}});
  sgd optimizer(model.parameters(), {.learning_rate = 0.01F});  // more would amplify rounding
  passes.train(batches);
  optimizer.step();
  optimizer.zero_grad();
  std::vector<double> all{to_scalar(passes.train(batches)), to_scalar(passes.forward(batches)[0])};
  for (const parameter& each : model.parameters()) {
    for (const float value : each.gradient()) all.push_back(value);
  }
  return all;
}

decoder_weights<any_family> stored(const std::string& name) {
  return decoder_weights<any_family>(checkpoint(fixtures() / "models" / name));
}

}  // namespace

TEST_CASE("every family has the same gradients with offloading and tiles") {
  for (const std::string& name : family_runs({"qwen2", "qwen3-moe", "qwen3-moe-fp8", "int8"})) {
    INFO(name);
    const auto weights = stored(name);
    decoder_options options{.full = name.ends_with("-full")};
    if (!options.full) options.lora = lora_options{.rank = 2};
    const auto want = second_step<cpu<0>>(weights, options);
    options.offload = both;
    CHECK(relative_error(second_step<cpu<0>>(weights, options), want) < 1e-5);
  }
}

DEVICE_TEST("offloading leaves the gradients as they are, on one device and on two") {
  const auto config = llama_json(1, {{"num_hidden_layers", 5}, {"tie_word_embeddings", true}});
  const lora_options dropping{.rank = 2, .dropout = 0.25};
  const std::vector<std::pair<decoder_weights<any_family>, decoder_options>> cases{
      {{config, 1}, {.lora = dropping}},
      {{config, 1, quant_format::nf4_double}, {.lora = lora_options{.rank = 2}}},
      {{config, 1}, {.full = true}},
      {stored("qwen3-moe-fp8"), {.lora = lora_options{.rank = 2}}}};
  for (const auto& [weights, resident] : cases) {
    INFO("case ", &resident - &cases[0].second);
    const auto want = second_step<D>(weights, resident);
    decoder_options options = resident;
    options.offload = {.weights = true, .group = 3};
    CHECK(relative_error(second_step<D>(weights, options), want) < 1e-5);
    options.offload = both;
    options.split_head = resident.lora && resident.lora->dropout == 0;
    CHECK(relative_error(second_step<D, Other>(weights, options), want) < 1e-5);
  }
}

DEVICE_TEST("a model with offloaded weights generates the same tokens") {
  const decoder_weights<any_family> weights(llama_json(1, {{"num_hidden_layers", 4}}), 1);
  const auto tokens_of = [&](offload_options offload) {
    const decoder<any_family, float, D> model(weights,
                                              {.lora = lora_options{}, .offload = offload});
    const auto passes = model.make_pipeline();
    adamw optimizer(model.parameters(), {.learning_rate = 0.1F});
    passes.train(made_up_batches<D>({{9}}));
    optimizer.step();
    // More rows than the kernels for decoding take, so that B is kept in the weights' padding.
    const prompt_list prompts(65, {3, 1});
    return generate(model, prompts, {.new_tokens = 3})[64].tokens;
  };
  CHECK(tokens_of(both) == tokens_of({}));
}

DEVICE_TEST("a device holds two offloaded blocks, and one block's activations") {
  const auto peak_of = [](int blocks, offload_options offload) {
    const decoder_weights<any_family> weights(llama_json(2, {{"num_hidden_layers", blocks}}), 1);
    const std::size_t before = memory_usage<D>().in_use;
    reset_peak_memory<D>();
    const lora_options tiny{.rank = 1, .targets = {"v_proj"}};
    const decoder<any_family, float, D> model(
        weights, {.lora = tiny, .recompute = true, .offload = offload});
    model.make_pipeline().train(made_up_batches<D>({{32}}));
    return static_cast<double>(memory_usage<D>().peak - before);
  };
  const auto per_block = [&](offload_options offload) {
    return (peak_of(4, offload) - peak_of(3, offload));
  };
  const double adapter = 2 * 4 * (32 + 16), input = 4 * 32 * 32;
  CHECK(per_block({}) > 4 * 32 * (2 * 32 + 2 * 16 + 3 * 96));
  CHECK(per_block({.weights = true}) <= input + adapter);
  CHECK(per_block({.weights = true, .activations = true}) <= adapter);
}

DEVICE_TEST("copies in host memory reuse their pages, whatever their sizes") {
  detail::device& place = detail::device_for<D>();
  const auto pool = std::make_shared<detail::pinned_pool>(place, 64);
  const auto pages_of = [&](std::size_t bytes) {
    const auto taken = pool->take(bytes);
    pool->give(taken);
    return taken.back().allocation;
  };
  const auto small = random_normal<float, D>({20}, 1), large = random_normal<float, D>({7, 9}, 2);
  const auto copy_of = [&](const tensor<float, D>& x) {
    return std::make_unique<detail::host_copy>(detail::access::of(x).value, pool);
  };
  auto first = copy_of(small);
  const auto second = copy_of(small);
  first.reset();
  const auto third = copy_of(transpose(large));  // in the first one's two pages, and two new ones
  CHECK(to_vector(detail::access::make<float, D>(second->fetch())) == to_vector(small));
  CHECK(to_vector(detail::access::make<float, D>(third->fetch())) == to_vector(transpose(large)));
  CHECK(pages_of(100) == 4);
  CHECK(pages_of(128) == 4);
}

TEST_CASE("the plan for offloading is never below the peak, and not far above") {
  const decoder_weights<any_family> plain(llama_json(4), 1),
      packed(llama_json(4), 1, quant_format::nf4);
  const row_lengths lengths(6, {80, 48});
  const auto adapted = [](offload_options offload) {
    return decoder_options{.lora = lora_options{.rank = 4}, .offload = offload};
  };
  const offload_options tiled{.weights = true, .activations = true, .tile_tokens = 100};
  check_estimate<float, cpu<0>>("weights", plain, adapted({.weights = true}), lengths, 1.3);
  check_estimate<float, cpu<0>>("activations", plain, adapted({.activations = true}), lengths, 1.3);
  check_estimate<float, cpu<0>>("both", packed, adapted(tiled), lengths, 1.3);
  check_estimate<float, cpu<0>>("tiles", packed, adapted(tiled), {{500}}, 1.3);
  check_estimate<float, cpu<0>, cpu<1>>("two devices", plain, adapted(tiled), lengths, 1.3);
  decoder_options split = adapted(tiled);
  split.split_head = true;
  check_estimate<float, cpu<0>, cpu<1>>("split head", plain, split, lengths, 1.3);
  check_estimate<float, cpu<0>>("experts", stored("qwen3-moe-fp8"), adapted(tiled), {{64}}, 1.3);
}

TEST_CASE("a plan counts the host's memory, and makes a group no larger than fits") {
  const model_cost model{
      .blocks = std::vector<part_cost>(
          4, {.activations = 10, .slots = 200, .host_weights = 100, .host_activations = 5}),
      .micro_batches = 8,
      .group = 8};
  const auto plan_for = [&](std::size_t limit, std::size_t host, bool is_cpu = false) {
    return plan_split(model, {{"device", limit, host, is_cpu}});
  };
  const split_plan roomy = plan_for(520, 560);
  CHECK((roomy.fits() && roomy.group == 8 && roomy.host.cost.bytes() == 400 + 8 * 20));
  check_mentions(to_string(roomy), {"400 B of weights", "160 B of activations", "8 micro-batches"});
  CHECK(plan_for(519, 560).group == 4);
  CHECK(plan_for(520, 479).group == 2);
  check_mentions(message_of<out_of_memory>([&] { plan_for(520, 419).blocks(); }),
                 {"host's memory", "420 B", "1 B more"});
  // A CPU device's own 240 bytes are in the same memory.
  CHECK((plan_for(520, 660, true).fits() && !plan_for(520, 659, true).fits()));
  CHECK(plan_devices<cpu<0>>()[0].host_limit < detail::device_for<cpu<0>>().capacity());
}
