// Times a layer of Qwen3-30B-A3B's experts, forward and backward, beside the GEMMs of a dense layer
// of the same active size: in float on a CPU, and in bf16 on a GPU. With --load, times loading
// checkpoints of ever more tensors.
//   experts [--device DEVICE] [--tokens N] [--rounds N] [--load]
#include <berth/detail/backend/multiply.hpp>
#include <berth/models/decoder.hpp>
#include <berth/models/families/qwen3_moe.hpp>
#include <berth/models/save.hpp>

#include <nlohmann/json.hpp>

#include <unistd.h>

#include "flags.hpp"
#include "timing.hpp"

using namespace berth;

namespace {

constexpr std::int64_t all_experts = 128, active_experts = 8, hidden_size = 2048,
                       expert_width = 768;

template <class T, class D>
auto noise(const shape& extents, std::uint64_t seed) {
  return random_normal<T, D>(extents, seed, 0, 0.02F);
}

/// Those of the forward pass, of the input's gradient, and perhaps of the weights'.
template <class T, class D>
std::function<void()> dense_gemms(std::int64_t tokens, bool trained) {
  using detail::access, detail::multiply_into, detail::transposed;
  const auto made = [](const shape& extents) { return access::of(noise<T, D>(extents, 9)).value; };
  const std::int64_t wide = active_experts * expert_width;
  return [trained, x = made({tokens, hidden_size}), y = made({tokens, hidden_size}),
          h = made({tokens, wide}), w = made({wide, hidden_size}), dw = made({wide, hidden_size})] {
    for (int matrix = 0; matrix < 3; ++matrix) {
      multiply_into(h, x, transposed(w));
      multiply_into(y, h, w);
      if (trained) multiply_into(dw, transposed(h), x);
    }
  };
}

template <class T, class D>
void time_layer(std::int64_t tokens, int rounds) {
  const auto x = trainable(random_normal<T, D>({tokens, hidden_size}, 1));
  const auto dy = noise<T, D>({tokens, hidden_size}, 2);
  const std::array stacks{noise<T, D>({all_experts, expert_width, hidden_size}, 3),
                          noise<T, D>({all_experts, expert_width, hidden_size}, 4),
                          noise<T, D>({all_experts, hidden_size, expert_width}, 5)};
  for (const bool trained : {false, true}) {
    const auto made = [&](const tensor<T, D>& w) { return trained ? trainable(w) : w; };
    const mixture_of_experts<T, D> layer{
        {made(noise<T, D>({all_experts, hidden_size}, 6)), {}, {}},
        {made(stacks[0]), made(stacks[1]), made(stacks[2]), {}, {}, {}},
        active_experts,
        true};
    const auto forget = [&] {
      x.zero_grad();
      for (const auto* w : {&layer.experts.gate, &layer.experts.up, &layer.experts.down})
        w->plain().zero_grad();
    };
    benchmark::print(
        detail::text(trained ? "trained" : "frozen", " experts, ", tokens, " tokens"),
        benchmark::take_turns<D>({{"a dense layer's GEMMs", dense_gemms<T, D>(tokens, trained)},
                                  {"berth", [&] { backward(layer(x).output, dy); }, forget}},
                                 rounds));
  }
}

/// The tensors are tiny, so the time is that of handling them.
void time_loading(int blocks) {
  using D = cpu<0>;
  const nlohmann::json config{{"model_type", "qwen3_moe"},   {"vocab_size", 64},
                              {"hidden_size", 64},           {"num_attention_heads", 4},
                              {"num_hidden_layers", blocks}, {"moe_intermediate_size", 8}};
  const auto folder =
      std::filesystem::temp_directory_path() / detail::text("berth-experts-", getpid());
  create_directories(folder);
  const decoder_weights<qwen3_moe> random(config, 1);
  save_checkpoint(folder, decoder<qwen3_moe, float, D>(random, {.full = true}).parameters(),
                  random);
  const auto load = [&] {
    const decoder<qwen3_moe, float, D> model(checkpoint(folder, {.quantize = quant_format::nf4}),
                                             {.lora = lora_options{}});
  };
  const double seconds = benchmark::take_turns<D>({{"", load}}, 3)[0].seconds;
  const std::size_t tensors = random.tensor_shapes().size();
  std::printf("%6zu tensors: %.2f s, %.0f us each\n", tensors, seconds,
              1e6 * seconds / static_cast<double>(tensors));
  remove_all(folder);
}

}  // namespace

int main(int argc, char** argv) try {
  int tokens = 4096, rounds = 3;
  bool load = false;
  std::string device = "cpu:0";
  detail::require(
      benchmark::read_flags(
          argc, argv,
          {{"--device", &device}, {"--tokens", &tokens}, {"--rounds", &rounds}, {"--load", &load}}),
      "usage: experts [--device DEVICE] [--tokens N] [--rounds N] [--load]");
  if (load) {
    for (const int blocks : {6, 24, 94}) time_loading(blocks);
    return 0;
  }
  with_devices<1>(device, [&]<class D>(D) {
    time_layer<std::conditional_t<Cpu<D>, float, bf16>, D>(tokens, rounds);
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "experts: %s\n", error.what());
  return 1;
}
