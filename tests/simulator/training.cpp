// Whole training steps of a Llama on simulated GPUs. Each case runs in a process of its own.
#include <parallel/llama_run.hpp>
#include <simulator/simulator.hpp>
#include <thread>

using namespace berth;
using namespace testing;

namespace {

constexpr auto on_one = &load_llama<bf16, gpu<0>>;
constexpr auto on_two = &load_llama<bf16, gpu<0>, gpu<1>>;
constexpr auto on_eight =
    &load_llama<bf16, gpu<0>, gpu<1>, gpu<2>, gpu<3>, gpu<4>, gpu<5>, gpu<6>, gpu<7>>;

const decoder_options adapted{.lora = lora_options{.rank = 2}};
const decoder_options everything{.full = true};

decoder_options split(decoder_options options) {
  options.split_head = true;
  return options;
}

decoder_weights<llama_family> tiny(bool tied, int blocks = 8,
                                   std::optional<quant_format> format = {}) {
  return {llama_json(1, {{"tie_word_embeddings", tied}, {"num_hidden_layers", blocks}}), 1, format};
}

}  // namespace

TEST_CASE("a step on 8 stages makes no wrong-GPU call and no host wait") {
  simulator::run_kernels(false);
  const row_lengths lengths(12, {5, 3});
  for (const bool tied : {false, true}) {
    for (const decoder_options& options :
         {adapted, everything, split(adapted), split(everything)}) {
      const auto run = on_eight(
          tiny(tied, 8, options.full ? std::nullopt : std::optional(quant_format::nf4)), options);
      adamw optimizer(run.parameters);
      to_scalar(run.step(optimizer, lengths));  // the first step tests the links, which waits
      const long waits = simulator::host_waits();
      const long copies = simulator::peer_copies();
      const auto loss = run.step(optimizer, lengths);
      CHECK(simulator::host_waits() == waits);
      CHECK(simulator::peer_copies() >= copies + 2L * 7 * 12);
      to_scalar(loss);
      CHECK(simulator::host_waits() > waits);
    }
  }
  CHECK(simulator::take_violations().empty());
  CHECK(simulator::gpus_with_context().size() == 8);
}

TEST_CASE("offloading makes no wrong-GPU call and no host wait") {
  simulator::run_kernels(false);
  bind_devices("cuda:1,cuda:2");
  const row_lengths lengths(5, {5, 3});
  decoder_options options = adapted;
  options.offload = {.weights = true, .activations = true, .group = 2, .tile_tokens = 3};
  for (const auto format : {std::optional<quant_format>(), {quant_format::nf4}}) {
    const auto run = load_llama<f16, gpu<0>, gpu<1>>(tiny(true, 8, format), options);
    adamw optimizer(run.parameters);
    to_scalar(run.step(optimizer, lengths));
    const long waits = simulator::host_waits();
    const std::size_t pinned = simulator::live_resources().pinned_blocks;
    const auto loss = run.step(optimizer, lengths);
    CHECK(simulator::host_waits() == waits);
    CHECK(simulator::live_resources().pinned_blocks == pinned);
    to_scalar(loss);
  }
  CHECK(simulator::take_violations().empty());
  CHECK(simulator::gpus_with_context() == std::vector{1, 2});
}

TEST_CASE("8 GPUs train as one does across a corrupt link") {
  simulator::corrupt_link(3, 4);
  const auto losses = [](const llama_run<gpu<0>>& run) {
    adamw optimizer(run.parameters, {.learning_rate = 0.01});
    const auto first = run.step(optimizer, {{4}, {2}, {3}});
    return doubles(std::vector{to_scalar(first), to_scalar(run.step(optimizer, {{4}, {2}, {3}}))});
  };
  const auto whole = losses(on_one(tiny(true), everything));
  CHECK(whole[1] < whole[0]);
  CHECK(relative_error(losses(on_eight(tiny(true), everything)), whole) < 1e-5);
  // Each shard rounds its term of the hidden states' gradient to bf16.
  CHECK(relative_error(losses(on_eight(tiny(true), split(everything))), whole) < 1e-3);
}

TEST_CASE("a step on 8 stages fails without the device guard") {
  simulator::run_kernels(false);
  const auto run = on_eight(tiny(true), adapted);
  adamw optimizer(run.parameters);
  to_scalar(run.step(optimizer, {{4}, {2}}));
  simulator::ignore_set_device(true);
  CHECK_THROWS_AS(run.step(optimizer, {{4}, {2}}), device_error);
  simulator::ignore_set_device(false);
  CHECK_FALSE(simulator::take_violations().empty());
}

TEST_CASE("training on cuda:1 never touches GPU 0") {
  simulator::run_kernels(false);
  bind_devices("cuda:1,cuda:1");
  const auto devices = plan_devices<gpu<0>, gpu<1>>();
  CHECK(devices[0].limit + devices[1].limit <= plan_devices<gpu<0>>()[0].limit);
  for (const auto load : {on_one, on_two}) {
    const auto run = load(checkpoint(fixtures() / "models/nf4-double"), adapted);
    adamw optimizer(run.parameters);
    to_scalar(run.step(optimizer, {{4}, {2}}));
    std::thread([&] { to_scalar(run.step(optimizer, {{4}, {2}})); }).join();
  }
  CHECK(simulator::gpus_with_context() == std::vector{1});
}

TEST_CASE("a failed allocation at any point of a step leaks nothing") {
  simulator::run_kernels(false);
  const row_lengths lengths{{4}, {3}};
  for (decoder_options options : {adapted, everything}) {
    options.recompute = options.full;
    const auto run = on_two(tiny(true, 2), options);
    adamw optimizer(run.parameters);
    const auto held = [&] {
      optimizer.zero_grad();
      synchronize<gpu<0>>();
      synchronize<gpu<1>>();
      return std::vector{simulator::live_resources().device_blocks,
                         simulator::live_resources().events, memory_usage<gpu<0>>().in_use,
                         memory_usage<gpu<1>>().in_use};
    };
    run.step(optimizer, lengths);
    const auto settled = held();
    long failed = 0;
    for (;; ++failed) {
      const long before = simulator::allocations();
      simulator::fail_allocations(failed);
      const std::string message = message_of<out_of_memory>([&] { run.step(optimizer, lengths); });
      simulator::fail_allocations(0, 0);
      REQUIRE(held() == settled);
      if (simulator::allocations() <= before + failed) break;
      check_mentions(message, {"gpu<", "out of memory"});
    }
    CHECK(failed >= 200);
  }
}

TEST_CASE("planned memory is never below the peak on GPUs") {
  simulator::run_kernels(false);
  const row_lengths lengths(4, {700, 324});
  for (const bool tied : {false, true}) {
    const auto config = llama_json(16, {{"tie_word_embeddings", tied}, {"vocab_size", 8000}});
    const auto on_both = [&](const char* name, const decoder_weights<llama_family>& weights,
                             const decoder_options& options) {
      check_estimate<bf16, gpu<0>, gpu<1>>(name, weights, options, lengths, 1.3);
    };
    on_both("adapter", {config, 1}, {.lora = lora_options{}});
    on_both("full", {config, 1}, everything);
    on_both("full, with a split head", {config, 1}, split(everything));
    on_both("adapter, with a split head", {config, 1}, split(adapted));
    on_both("quantized and recomputed", {config, 1, quant_format::nf4},
            {.lora = lora_options{}, .recompute = true});
    on_both("offloaded", {config, 1, quant_format::nf4},
            {.lora = lora_options{}, .offload = {true, true, 1, 512}});
  }
}
