// Whole LoRA steps on random weights at real shapes: forward, backward, clipping and AdamW.
// step_peers.py runs this with --serve, in turn with transformers + peft.
#include <berth/backend/attention.hpp>
#include <berth/math/random.hpp>
#include <berth/models/llama.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/clip.hpp>
#include <berth/tensor/host.hpp>

#include <nlohmann/json.hpp>

#include <iostream>

#include "flags.hpp"
#include "timing.hpp"

namespace {

using namespace berth;
using nlohmann::json;

struct problem {
  std::string title;
  json config;
  bool on_gpu = true, nf4 = false, recompute = false;
  std::int64_t rows = 4, length = 2048;
};

json llama_shape(int vocabulary, int hidden, int intermediate, int blocks, int heads, int shared,
                 bool tied) {
  return {{"model_type", "llama"},         {"vocab_size", vocabulary},
          {"hidden_size", hidden},         {"intermediate_size", intermediate},
          {"num_hidden_layers", blocks},   {"num_attention_heads", heads},
          {"num_key_value_heads", shared}, {"tie_word_embeddings", tied}};
}

std::vector<problem> problems() {
  const json large = llama_shape(128256, 4096, 14336, 32, 32, 8, false);
  return {{.title = "SmolLM2-135M, float32",
           .config = llama_shape(49152, 576, 1536, 30, 9, 3, true),
           .on_gpu = false,
           .length = 256},
          {"Llama-3.2-1B, bf16", llama_shape(128256, 2048, 8192, 16, 32, 8, true)},
          {"Llama-3.1-8B, bf16", large},
          {.title = "Llama-3.1-8B, NF4", .config = large, .nf4 = true},
          {.title = "Llama-3.1-8B, NF4, blocks recomputed",
           .config = large,
           .nf4 = true,
           .recompute = true}};
}

struct settings {
  std::string device, only;
  int rounds = 5;
  bool list = false;  ///< print each problem as a line of JSON
  int serve = -1;     ///< take a step of this problem for each line of the input
};

template <class T, class D>
void run(const settings& chosen, const problem& p) {
  const llama_weights weights(p.config, 1, p.nf4 ? std::optional(quant_format::nf4) : std::nullopt);
  llama_options options;
  options.lora.emplace();
  options.recompute = p.recompute;
  const llama<T, D> model(weights, options);
  const auto passes = model.make_pipeline();
  adamw optimizer(model.parameters());

  std::vector<std::int32_t> ids(static_cast<std::size_t>(p.rows * p.length));
  const auto vocabulary = static_cast<std::uint64_t>(model.config().vocabulary);
  for (std::size_t i = 0; i < ids.size(); ++i)
    ids[i] = static_cast<std::int32_t>(detail::random_bits(2, i) % vocabulary);
  std::vector<token_row> rows;
  for (auto first = ids.begin(); first != ids.end(); first += p.length)
    rows.push_back({{first, first + p.length}, {first, first + p.length}});

  tensor<float, D> loss;
  const benchmark::candidate step{p.title, [&] {
                                    loss = passes.train({pack_rows<D>(rows)});
                                    clip_grad_norm<D>(model.parameters(), 1);
                                    optimizer.step();
                                    optimizer.zero_grad();
                                  }};
  if (chosen.serve >= 0) {
    for (std::string line; std::getline(std::cin, line);) {
      const double seconds = benchmark::time_once<D>(step).seconds;
      std::cout << json{seconds, memory_usage<D>().peak, to_scalar(loss)} << '\n' << std::flush;
    }
    return;
  }
  const benchmark::timing found = benchmark::take_turns<D>({step}, chosen.rounds)[0];
  std::printf("%s on %s: %.0f tokens/s, peak %.2f GiB, loss %.2f (a step: %.0f to %.0f ms)\n",
              p.title.c_str(), device_name<D>().c_str(),
              static_cast<double>(ids.size()) / found.seconds,
              static_cast<double>(memory_usage<D>().peak) / (1 << 30),
              static_cast<double>(to_scalar(loss)), 1e3 * found.least, 1e3 * found.most);
  std::fflush(stdout);
}

settings parse(int argc, char** argv) {
  settings chosen;
  const bool valid = benchmark::read_flags(argc, argv,
                                           {{"--list", &chosen.list},
                                            {"--serve", &chosen.serve},
                                            {"--device", &chosen.device},
                                            {"--only", &chosen.only},
                                            {"--rounds", &chosen.rounds}});
  detail::require(valid && chosen.rounds > 0,
                  "usage: step [--device cpu:0|cuda:0] [--only WORDS] [--rounds N]");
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
        (!chosen.device.empty() &&
         p.on_gpu != (parse_devices(chosen.device)[0].kind == device_kind::gpu)))
      continue;
    any = true;
    if (chosen.list) {
      std::cout << json{{"index", index},  {"title", p.title},  {"config", p.config},
                        {"gpu", p.on_gpu}, {"nf4", p.nf4},      {"recompute", p.recompute},
                        {"rows", p.rows},  {"length", p.length}}
                << '\n';
    } else if (!p.on_gpu) {
      run<float, cpu<0>>(chosen, p);
    } else if (gpu_count() > 0) {
      if (detail::open_attention_library() == nullptr)
        std::fputs("step: built without berth::cudnn, so attention takes the slow path\n", stderr);
      run<bf16, gpu<0>>(chosen, p);
    } else {
      std::printf("%s: not run, as there is no GPU\n", p.title.c_str());
    }
  }
  detail::require(any, "no model for that device has '", chosen.only, "' in its title");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "step: %s\n", error.what());
  return 1;
}
