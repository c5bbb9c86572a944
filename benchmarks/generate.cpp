// Times generation with random weights at SmolLM2-135M's shape, beside one read of those weights.
// generate_peers.py times examples/generate beside transformers and llama.cpp.
#include <berth/models/generate.hpp>
#include <berth/ops/reduce.hpp>

#include <thread>

#include "flags.hpp"
#include "timing.hpp"
#include "training_step.hpp"

namespace {

using namespace berth;

constexpr std::int64_t prompt_tokens = 32, new_tokens = 64;

/// Reads so many bytes: on a CPU with every core and no arithmetic, on a GPU as a sum.
template <class D>
std::function<void()> reader_of(std::size_t bytes) {
  if constexpr (Cpu<D>) {
    const std::size_t cores = std::thread::hardware_concurrency();
    return [parts = std::vector(cores, std::vector<char>(bytes / cores, 1))] {
      std::atomic<bool> found = false;
      std::vector<std::jthread> threads;
      threads.reserve(parts.size());
      for (const auto& part : parts)
        threads.emplace_back([&] { found = std::memchr(part.data(), 0, part.size()) != nullptr; });
    };
  } else {
    return [x = ones<float, D>({bytes / 4})] { sum(x); };
  }
}

template <class T, class D>
void measure(const char* name, std::optional<quant_format> format, int rounds) {
  const nlohmann::json config = benchmark::llama_shape(49152, 576, 1536, 30, 9, 3, true);
  const std::size_t before = memory_usage<D>().in_use;
  const decoder<llama_family, T, D> model({config, 1, format});
  const std::size_t bytes = memory_usage<D>().in_use - before;
  const auto generating = [&](std::size_t batch, std::int64_t tokens) {
    prompt_list prompts(batch, std::vector<std::int32_t>(prompt_tokens));
    for (std::size_t i = 0; i < batch; ++i)
      std::iota(prompts[i].begin(), prompts[i].end(), 100 * i);
    return benchmark::candidate{name, [=] { generate(model, prompts, {.new_tokens = tokens}); }};
  };
  // With the device named twice, times are by the host's clock, which the floor needs.
  const auto found = benchmark::take_turns<D, D>({{"reading", reader_of<D>(bytes)},
                                                  generating(1, 1),
                                                  generating(1, new_tokens),
                                                  generating(16, new_tokens)},
                                                 rounds);
  const double reading = found[0].seconds;
  const double token = (found[2].seconds - found[1].seconds) / (new_tokens - 1);
  const double one = new_tokens / found[2].seconds, sixteen = 16 * new_tokens / found[3].seconds;
  std::printf("  %-8s %10.2f %10.2f %7.2f x %10.1f %10.1f\n", name, 1e3 * reading, 1e3 * token,
              token / reading, one, sixteen);
}

}  // namespace

int main(int argc, char** argv) try {
  std::string device = "auto", only;
  int rounds = 5;
  detail::require(
      benchmark::read_flags(argc, argv,
                            {{"--device", &device}, {"--only", &only}, {"--rounds", &rounds}}) &&
          (only.empty() || only == "f32" || only == "bf16" || only == "nf4"),
      "usage: generate [--device DEVICE] [--only f32|bf16|nf4] [--rounds N]");
  if (device == "auto") device = to_string(parse_devices(device)[0]);
  std::printf("SmolLM2-135M on %s; tokens/s include the prompts\n  %-8s %10s %10s %9s %10s %10s\n",
              device.c_str(), "weights", "read, ms", "token, ms", "", "batch 1", "batch 16");
  with_devices<1>(device, [&]<class D>(D) {
    if (only.empty() || only == "f32") measure<float, D>("f32", {}, rounds);
    if (only.empty() || only == "bf16") measure<bf16, D>("bf16", {}, rounds);
    if (only.empty() || only == "nf4") measure<bf16, D>("nf4", quant_format::nf4, rounds);
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "generate: %s\n", error.what());
  return 1;
}
