// Times whole training steps on random weights at real shapes, beside their GEMMs alone.
// step_peers.py runs this with --serve, in turn with transformers + peft.
#include <berth/detail/backend/records.hpp>
#include <berth/tensor/host.hpp>

#include <iostream>

#include "flags.hpp"
#include "published.hpp"
#include "step_floor.hpp"
#include "timing.hpp"
#include "training_step.hpp"

namespace {

using namespace berth;
using nlohmann::json;

struct problem : benchmark::step_case {
  std::string target = "1.2 x the stack with Liger, in no more memory";
  bool on_gpu = true;
  dtype type = dtype::bf16;
};

std::vector<problem> problems() {
  const json small = benchmark::llama_shape(49152, 576, 1536, 30, 9, 3, true);
  std::vector<problem> all;
  const auto on_cpu = [&](const char* name, const char* title, const char* target) -> problem& {
    return all.emplace_back(
        problem{{.name = name, .title = title, .config = small, .lengths = {256, 256, 256, 256}},
                target,
                /*on_gpu=*/false});
  };
  on_cpu("135m", "SmolLM2-135M, float32", "1.3 x").type = dtype::f32;
  on_cpu("135m-bf16", "SmolLM2-135M, bf16", "2 x");
  on_cpu("135m-long", "SmolLM2-135M, bf16, one sequence", "2 x").lengths = {2048};
  problem& other = on_cpu("360m", "SmolLM2-360M, bf16", "1.7 x");
  other.config = benchmark::llama_shape(49152, 960, 2560, 32, 15, 5, true);
  other.lengths = {400, 400};
  on_cpu("135m-nf4", "SmolLM2-135M, NF4 and bf16", "1.7 x").quantize = quant_format::nf4;
  on_cpu("135m-full", "SmolLM2-135M, bf16, all weights", "1.7 x").full = true;
  problem& qwen =
      on_cpu("qwen3.5", "an eighth of Qwen3.5-9B's blocks and vocabulary, bf16", "1.7 x");
  qwen.config = benchmark::qwen3_5_9b();
  qwen.config.update({{"num_hidden_layers", 4}, {"vocab_size", 248320 / 8}});
  qwen.targets = benchmark::qwen3_5_targets();
  qwen.lengths = {1024};
  const auto part_of = [&](const char* name, const char* title, json config, int blocks,
                           int vocabulary) -> problem& {
    problem& made = on_cpu(name, title, "1.7 x");
    config.update({{"num_hidden_layers", blocks}, {"vocab_size", vocabulary}});
    made.config = std::move(config);
    made.lengths = {1024};
    return made;
  };
  part_of("gemma4-e2b", "10 of Gemma 4 E2B's 35 blocks, bf16", benchmark::gemma4_e2b(10, 5), 10,
          65536);
  part_of("gemma4-31b", "2 of Gemma 4 31B's 60 blocks, bf16", benchmark::gemma4_31b(), 2, 8192);
  problem& oss = part_of("gpt-oss", "2 of gpt-oss-20b's 24 blocks, MXFP4 and bf16",
                         benchmark::gpt_oss_20b(), 2, 16384);
  oss.quantize = quant_format::mxfp4;
  oss.targets = benchmark::attention_targets();
  for (const benchmark::step_case& each : benchmark::gpu_cases()) all.push_back({each});
  return all;
}

struct settings {
  std::string device, only, name;
  int rounds = 5;
  bool list = false;  ///< print each problem as a line of JSON
  int serve = -1;     ///< take a step of this problem for each line of the input
};

template <class T, class D>
void run(const settings& chosen, const problem& p) {
  reset_peak_memory<D>();
  benchmark::training_step<T, D> take_step(p);
  tensor<float, D> loss;
  const benchmark::candidate step{p.title, [&] { loss = take_step(); }};
  if (chosen.serve >= 0) {
    for (std::string line; std::getline(std::cin, line);) {
      const double seconds = benchmark::time_once<D>(step).seconds;
      std::cout << json{seconds, memory_usage<D>().peak, to_scalar(loss)} << '\n' << std::flush;
    }
    return;
  }
  benchmark::time_once<D>(step);
  const std::size_t peak = memory_usage<D>().peak;  // before the floor has its arrays
  std::vector<benchmark::timing> found;
  try {
    if (p.config["model_type"] == "llama") {
      const benchmark::step_floor floor(detail::device_for<D>(), dtype_of<T>, take_step.config(),
                                        p.lengths);
      std::vector<benchmark::candidate> candidates{
          step, {"its weights' GEMMs", [&] { floor.weights(p.full); }}};
      if (!p.on_gpu && !p.full) candidates.push_back({"all its GEMMs", [&] { floor.all(); }});
      found = benchmark::take_turns<D>(candidates, chosen.rounds);
    }
  } catch (const out_of_memory&) {
    std::fputs("step: the floor's arrays do not fit beside the model, so the step is timed alone\n",
               stderr);
  }
  if (found.empty()) found = benchmark::take_turns<D>({step}, chosen.rounds);
  std::printf(
      "%s on %s: %.0f tokens/s, peak %.2f GiB, loss %.2f (a step: %.0f to %.0f ms) [case %s, "
      "median %.1f ms]\n",
      p.title.c_str(), device_name<D>().c_str(), static_cast<double>(p.tokens()) / found[0].seconds,
      static_cast<double>(peak) / (1 << 30), static_cast<double>(to_scalar(loss)),
      1e3 * found[0].least, 1e3 * found[0].most, p.name.c_str(), 1e3 * found[0].seconds);
  for (std::size_t i = 1; i < found.size(); ++i) {
    std::printf("  %.2f x %s (%.0f ms)\n", found[0].seconds / found[i].seconds,
                found[i].name.c_str(), 1e3 * found[i].seconds);
  }
  std::fflush(stdout);
}

settings parse(int argc, char** argv) {
  settings chosen;
  const bool valid = benchmark::read_flags(argc, argv,
                                           {{"--list", &chosen.list},
                                            {"--serve", &chosen.serve},
                                            {"--device", &chosen.device},
                                            {"--only", &chosen.only},
                                            {"--case", &chosen.name},
                                            {"--rounds", &chosen.rounds}});
  detail::require(valid && chosen.rounds > 0,
                  "usage: step [--device cpu:0|cuda:0] [--only WORDS] [--case NAME] [--rounds N]");
  return chosen;
}

}  // namespace

int main(int argc, char** argv) try {
  const settings chosen = parse(argc, argv);
  if (!chosen.device.empty()) bind_devices(chosen.device);
  int index = -1;
  bool any = false;
  for (const problem& p : problems()) {
    if ((++index != chosen.serve && chosen.serve >= 0) ||
        p.title.find(chosen.only) == std::string::npos ||
        (!chosen.name.empty() && p.name != chosen.name) ||
        (!chosen.device.empty() &&
         p.on_gpu != (parse_devices(chosen.device)[0].kind == device_kind::gpu)))
      continue;
    any = true;
    const bool nf4 = p.quantize && p.quantize != quant_format::mxfp4;  // which a peer dequantizes
    if (chosen.list) {
      std::cout << json{{"index", index},           {"title", p.title},
                        {"config", p.config},       {"gpu", p.on_gpu},
                        {"target", p.target},       {"dtype", to_string(p.type)},
                        {"full", p.full},           {"nf4", nf4},
                        {"recompute", p.recompute}, {"rows", p.lengths.size()},
                        {"length", p.lengths[0]},   {"case", p.name},
                        {"targets", p.targets}}
                << '\n';
    } else if (!p.on_gpu) {
      (p.type == dtype::f32 ? run<float, cpu<0>> : run<bf16, cpu<0>>)(chosen, p);
    } else if (gpu_count() > 0) {
      if (detail::backend_of(device_kind::gpu).open_attention == nullptr)
        std::fputs("step: built without berth::cudnn, so attention takes the slow path\n", stderr);
      run<bf16, gpu<0>>(chosen, p);
    } else {
      std::printf("%s: not run, as there is no GPU\n", p.title.c_str());
    }
  }
  detail::require(any, "no model for that device has '", chosen.only, "' in its title",
                  chosen.name.empty() ? "" : " and is the case ", chosen.name);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "step: %s\n", error.what());
  return 1;
}
