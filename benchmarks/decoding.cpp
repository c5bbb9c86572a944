// The decoding kernels alone, at the shapes of Llama-3.1-8B and Qwen3-30B-A3B in bf16, against a
// copy that moves as many bytes.
//   decoding [--device cuda:0] [--rounds 9] [--shrink 1]
// --shrink divides the sizes, to try the program out.
#include <berth/berth.hpp>

#include "flags.hpp"
#include "timing.hpp"

using namespace berth;
using benchmark::candidate;
using detail::text;
using std::int64_t;

namespace {

template <Device D>
struct decoding_benchmark {
  int rounds, shrink;
  /// A run takes so many layers, which together do not fit a GPU's cache.
  int layers = shrink > 1 ? 1 : 8;

  void compare(const std::string& title, std::size_t bytes, std::vector<candidate> others) const {
    const auto half = zeros<std::int32_t, D>({bytes / 8});
    others.insert(others.begin(), {"a copy of half the bytes", [half] { (void)clone(half); }});
    benchmark::print(text(title, " on ", device_name<D>()),
                     benchmark::take_turns<D>(others, rounds));
  }

  void few_rows(quant_format format) const {
    const shape extents{14336 / shrink, 4096 / shrink};
    const auto plain = random_normal<bf16, D>(extents, 1);
    std::vector<linear<bf16, D>> all;
    std::size_t bytes = 0;
    for (int i = 0; i < layers; ++i) {
      const auto codes = quantize(plain, format);
      all.push_back({codes, {}, {}});
      bytes += codes.bytes();
    }
    const auto with = [&](int64_t rows) {
      return candidate{text(rows, " x ", extents[1]),
                       [&all, x = random_normal<bf16, D>({rows, extents[1]}, 2)] {
                         for (const auto& layer : all) (void)layer(x);
                       }};
    };
    compare(text(layers, " GEMMs with ", extents, " in ", to_string(format)), bytes,
            {with(1), with(8), with(16)});
  }

  void attention(std::size_t sequences, int64_t length, int64_t key_heads) const {
    const std::vector<int64_t> lengths(sequences, length / shrink);
    const auto count = std::ssize(lengths);
    const key_value_cache<D> cache({lengths, 1, int64_t{layers} * (rounds + 2)});
    const auto prompts = random_normal<bf16, D>({count * lengths[0], key_heads, 128}, 1);
    cached_attention(prompts, prompts, prompts, cache, {.lengths = lengths});
    const auto q = random_normal<bf16, D>({count, 32, 128}, 2);
    const auto k = random_normal<bf16, D>({count, key_heads, 128}, 3);
    const auto steps = [&] {
      for (int i = 0; i < layers; ++i) cached_attention(q, k, k, cache);
    };
    compare(text(layers, " steps of attention after ", count, " x ", lengths[0], " tokens"),
            static_cast<std::size_t>(layers) * cache.bytes(),
            {{text("32 heads, ", key_heads, " KV heads"), steps}});
  }

  /// With 16 tokens the kernel for few rows reads the codes, and with 17 they are dequantized.
  void quantized_experts() const {
    constexpr int64_t active = 8;
    const int64_t count = std::max<int64_t>(128 / shrink, active);
    const int64_t hidden = 2048 / shrink, width = std::max(768 / shrink / 32, 1) * int64_t{32};
    std::size_t bytes = 0;
    const auto stack = [&](const shape& extents) {
      std::vector<weight<bf16, D>> all;
      for (int64_t i = 0; i < count; ++i) {
        const auto codes = quantize(random_normal<bf16, D>(extents, 1), quant_format::nf4);
        all.emplace_back(codes);
        bytes += codes.bytes();
      }
      return stack_weights(all);
    };
    const experts<bf16, D> layer{
        stack({width, hidden}), stack({width, hidden}), stack({hidden, width}), {}, {}, {}};
    const auto with = [&](int64_t tokens) {
      std::vector<std::int32_t> each(static_cast<std::size_t>(tokens * active));
      for (std::size_t i = 0; i < each.size(); ++i)
        each[i] = static_cast<std::int32_t>(static_cast<int64_t>(i) % count);
      const auto chosen = reshape(from_vector<std::int32_t, D>(each), {tokens, active});
      const auto x = random_normal<bf16, D>({tokens, hidden}, 2);
      const auto shares = ones<float, D>({tokens, active});
      return candidate{text(tokens, " tokens"), [=, &layer] { (void)layer(x, chosen, shares); }};
    };
    compare(text("all of ", count, " experts in nf4"), bytes, {with(16), with(17)});
  }

  void sampling(int64_t rows) const {
    const auto logits = random_normal<float, D>({rows, 128256 / shrink}, 1, 0, 3);
    const auto keys = zeros<int64_t, D>({rows});
    const auto with = [&](const char* name, sampling_options options) {
      return candidate{name, [=] { (void)sample_tokens(logits, keys, options); }};
    };
    compare(
        text("sampling from ", logits.shape()),
        sizeof(float) * static_cast<std::size_t>(logits.shape().elements()),
        {with("greedy", {}), with("top-p", {1, 0, 0.9F}), with("top-k and top-p", {1, 50, 0.9F})});
  }

  void run() const {
    const decoding scope;
    using enum quant_format;
    for (const quant_format format : {nf4, nf4_double, int8, fp8}) few_rows(format);
    attention(16, 2000, 8);
    attention(1, 32000, 8);
    attention(1, 32000, 4);
    quantized_experts();
    sampling(1);
    sampling(16);
  }
};

}  // namespace

int main(int argc, char** argv) try {
  std::string device = gpu_count() > 0 ? "cuda:0" : "cpu:0";
  int rounds = 9, shrink = 1;
  const bool known = benchmark::read_flags(
      argc, argv, {{"--device", &device}, {"--rounds", &rounds}, {"--shrink", &shrink}});
  detail::require(known && shrink > 0 && 64 % shrink == 0,
                  "usage: decoding [--device DEVICE] [--rounds N] [--shrink N], where the last "
                  "divides 64");
  with_devices<1>(device,
                  [&]<Device D>(D /*tag*/) { decoding_benchmark<D>{rounds, shrink}.run(); });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "decoding: %s\n", error.what());
  return 1;
}
