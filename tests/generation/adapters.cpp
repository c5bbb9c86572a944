// Adapters while decoding: they are prepared once, and never go stale.
#include <berth/detail/backend/records.hpp>
#include <berth/models/families.hpp>

#include <utility>

#include "scoring.hpp"

using namespace berth;
using namespace testing;

namespace {

using host = cpu<0>;
using model_type = decoder<any_family, float, host>;

model_type adapted(const char* name, std::optional<quant_format> format = {}) {
  const decoder_weights<any_family> weights =
      checkpoint(fixtures() / "models" / name, {.quantize = format});
  return model_type(weights, {.lora = lora_options{.rank = 3}});
}

/// Writes new values to every adapter in place, as an optimizer does.
void update(const model_type& model, std::uint64_t seed) {
  const no_grad off;
  for (const parameter& each : model.parameters()) {
    auto values = each.as<float, host>();
    values += random_normal<float, host>(values.shape(), ++seed, 0, 0.05F);
  }
}

/// The kernels that `work` launches on CPU devices.
int launches_in(const std::function<void()>& work) {
  static auto& launch = detail::backend_of(device_kind::cpu).launch;
  static const auto original = launch;
  static int count = 0;
  const detail::scoped_value counting(
      launch, +[](detail::device& target, const detail::kernel_call& call) {
        ++count;
        original(target, call);
      });
  work();
  return std::exchange(count, 0);
}

}  // namespace

TEST_CASE("no token prepares the adapters again") {
  const auto launches_per_token = [](const model_type& model, std::int64_t samples) {
    const auto launches_for = [&](std::int64_t tokens) {
      return launches_in(
          [&] { generate(model, {{4, 5}}, {.new_tokens = tokens, .samples = samples}); });
    };
    const int two = launches_for(2);
    return launches_for(3) - two;
  };
  // With 70 rows, the large GEMM takes B as extra depth.
  for (const auto& [model, samples] : {std::pair{adapted("llama-tied", quant_format::nf4), 2},
                                       {adapted("llama-tied"), 2},
                                       {adapted("llama-tied"), 70}}) {
    CAPTURE(samples);
    const int with_adapters = launches_per_token(model, samples);
    const without_adapters off;
    CHECK(with_adapters == launches_per_token(model, samples));  // they add only GEMMs
  }
}

TEST_CASE("each generation uses the adapters' current values") {
  for (const model_type& model :
       {adapted("llama-tied"), adapted("llama-tied", quant_format::nf4), adapted("qwen3-moe")}) {
    for (const std::int64_t samples : {2, 70}) {
      update(model, 7);
      CHECK(sampler_error<host>(model, {{4, 5}},
                                {.new_tokens = 3, .samples = samples, .sampling = {1}}) < 1e-4);
    }
  }
}

DEVICE_TEST("a decoding scope notices an adapter that is written, rescaled or replaced") {
  const auto random = [](const shape& extents, std::uint64_t seed) {
    return random_normal<float, D>(extents, seed);
  };
  linear<float, D> layer{
      random({6, 8}, 1), {}, lora<D>{random({2, 8}, 2), random({6, 2}, 3), 1, 0, 0}};
  lora<D>& adapter = layer.adapter.value();
  const auto x = random({3, 8}, 4);
  const decoding scope;
  const auto check = [&] {
    const auto term = matmul(matmul(x, transpose(adapter.a)), transpose(adapter.b)) * adapter.scale;
    const auto want = matmul(x, transpose(layer.weight.plain())) + term;
    CHECK(relative_error(doubles(to_vector(layer(x))), doubles(to_vector(want))) < 1e-5);
  };
  check();
  adapter.scale = 0.5F;
  check();
  adapter.b *= 3.0F;
  check();
  const std::size_t held = memory_usage<D>().in_use;
  adapter.a = random({2, 8}, 5);
  check();
  CHECK(memory_usage<D>().in_use == held);  // the stale copy is freed
}

TEST_CASE("the plan of a generation counts the adapters' copies") {
  const decoder_weights<any_family> weights = checkpoint(fixtures() / "models/qwen3-moe");
  const auto cache_for = [&](const decoder_options& options) {
    const generation_workload work{dtype::f32, device_kind::cpu, 1, {3}};
    std::size_t bytes = 0;
    for (const part_cost& block : generation_costs(weights, options, {}, work).blocks)
      bytes += block.cache;
    return bytes;
  };
  const decoder_options options{.lora = lora_options{.rank = 8}};
  const model_type model(weights, options);
  std::size_t adapters = 0;
  for (const parameter& each : model.parameters())
    adapters += static_cast<std::size_t>(each.shape().elements()) * sizeof(float);
  CHECK(cache_for(options) >= cache_for({}) + adapters);
}
