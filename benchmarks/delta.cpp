// Times a gated delta layer of Qwen3.5-9B in bf16, forward and backward, with frozen weights.
//   delta [--device DEVICE] [--tokens N] [--rounds N]
#include <berth/nn/delta_rule.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>

#include "flags.hpp"
#include "timing.hpp"

using namespace berth;

namespace {

constexpr std::int64_t hidden = 4096, key_heads = 16, heads = 32, size = 128;
constexpr std::int64_t values = heads * size, channels = 2 * key_heads * size + values;

template <class D>
void time_layer(std::int64_t tokens, int rounds) {
  std::uint64_t seed = 0;
  const auto noise = [&](const shape& extents, float deviation = 1) {
    return random_normal<bf16, D>(extents, ++seed, 0, deviation);
  };
  const residual_sublayer<bf16, D, gated_delta_mixer<bf16, D>> layer{
      .norm = {noise({hidden})},
      .inputs = {{noise({channels + values + 2 * heads, hidden}, 0.02F), {}, {}}},
      .mixer = {{noise({channels, 4}, 0.3F), true},
                noise({heads}),
                noise({heads}),
                {noise({size})},
                key_heads},
      .output = {noise({hidden, values}, 0.02F), {}, {}}};
  const auto x = trainable(noise({tokens, hidden})), dy = noise({tokens, hidden});
  const auto mixed = noise({tokens, values}),
             projected = noise({tokens, channels + values + 2 * heads});
  const auto keys = noise({tokens, key_heads, size}), v = noise({tokens, heads, size});
  const auto beta = trainable(sigmoid(cast<float>(noise({tokens, heads}))));
  const auto log_decay = log(detach(beta));
  const auto gemms = [&] {
    layer.inputs[0](detach(x));
    layer.output(mixed);
    matmul(dy, layer.output.weight.plain());
    matmul(projected, layer.inputs[0].weight.plain());
  };
  benchmark::print(detail::text("a gated delta layer, ", tokens, " tokens"),
                   benchmark::take_turns<D>(
                       {{"its projections' GEMMs", gemms},
                        {"berth", [&] { backward(layer(x, sequence_context<D>{}), dy); },
                         [&] { x.zero_grad(); }},
                        {"berth, the rule alone",
                         [&] { backward(gated_delta_rule(keys, keys, v, log_decay, beta), v); }}},
                       rounds));
}

}  // namespace

int main(int argc, char** argv) try {
  std::string device = "cpu:0";
  int tokens = 1000, rounds = 3;
  detail::require(
      benchmark::read_flags(
          argc, argv, {{"--device", &device}, {"--tokens", &tokens}, {"--rounds", &rounds}}) &&
          tokens > 0 && rounds > 0,
      "usage: delta [--device DEVICE] [--tokens N] [--rounds N]");
  bind_devices(device);
  const bool on_gpu = parse_devices(device)[0].kind == device_kind::gpu;
  (on_gpu ? time_layer<gpu<0>> : time_layer<cpu<0>>)(tokens, rounds);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "delta: %s\n", error.what());
  return 1;
}
