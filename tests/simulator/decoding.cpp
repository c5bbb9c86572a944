// The decoding kernels on simulated GPUs, against the CPU's results. Each case runs in a process of
// its own.
#include <berth/berth.hpp>

#include <numeric>
#include <simulator/simulator.hpp>
#include <support/gradient.hpp>

#include "../../benchmarks/random_codes.hpp"

using namespace berth;
using namespace testing;
using benchmark::affine_layout;
using benchmark::random_codes;
using detail::access;
using detail::quant_layout;

namespace {

using host = cpu<0>;
using test_gpu = gpu<0>;

/// Values that every floating-point type holds, or nearly so.
template <class T>
tensor<T, host> noise(const shape& extents, std::uint64_t seed) {
  return cast<T>(cast<bf16>(random_normal<float, host>(extents, seed)));
}

constexpr std::size_t codings = 9;

/// Each coding, as a checkpoint may have it.
std::vector<quant_layout> layouts(const shape& extents, dtype rounding) {
  using enum quant_format;
  // Only the generic kernels take affine weights with float scales.
  const dtype scale_type = rounding == dtype::f32 && extents[1] % 32 == 0 ? dtype::bf16 : rounding;
  return {
      {.format = nf4, .extents = extents, .rounding = rounding},
      {fp4, extents, rounding, 32, 4, 0.1F},
      {.format = int8, .extents = extents, .rounding = rounding, .tile_columns = extents[1]},
      {.format = fp8, .extents = extents, .rounding = rounding, .tile_rows = 8, .tile_columns = 32},
      detail::fp4_layout(nvfp4, extents, rounding),
      detail::fp4_layout(mxfp4, extents, rounding),
      affine_layout(extents, scale_type, 4, 64, true),
      affine_layout(extents, scale_type, 8, 32, false),
      affine_layout(extents, scale_type, 4, 32, true, true)};
}

/// ones + x W' in float, for weights side by side.
template <class D, class T>
std::vector<double> few_rows_on(const tensor<T, host>& x, const std::vector<quantized<host>>& all) {
  std::vector<detail::weight_data> weights;
  std::int64_t outputs = 0;
  for (const auto& each : all) {
    weights.push_back(access::of(weight<T, D>(transfer<D>(each))));
    outputs += each.shape()[0];
  }
  const auto y = ones<float, D>({x.shape()[0], outputs});
  detail::multiply_few_rows(access::of(y).value, true, access::of(transfer<D>(x)).value, weights,
                            nullptr);
  return values_of(y);
}

/// With the `rounding` of T, or in float, both devices multiply the same values.
template <class T>
void check_few_rows(std::int64_t rows, std::int64_t inputs,
                    const std::vector<std::int64_t>& outputs, dtype rounding = dtype_of<T>) {
  for (std::size_t coding = 0; coding < codings; ++coding) {
    INFO("coding ", coding, ", ", rows, " x ", inputs);
    std::vector<quantized<host>> weights;
    weights.reserve(outputs.size());
    for (const std::int64_t count : outputs)
      weights.push_back(random_codes(layouts({count, inputs}, rounding)[coding], weights.size()));
    const auto x = noise<T>({rows, inputs}, 9);
    CHECK(relative_error(few_rows_on<test_gpu>(x, weights), few_rows_on<host>(x, weights)) < 1e-6);
  }
}

void check_few_rows() {
  check_few_rows<bf16>(1, 1184, {40, 3, 70, 5});
  check_few_rows<bf16>(16, 96, {300});
  check_few_rows<f16>(11, 1184, {33});
  check_few_rows<f16>(2, 160, {35}, dtype::bf16);
  check_few_rows<float>(6, 288, {34, 2});
  check_few_rows<float>(1, 64, {9}, dtype::f16);
  check_few_rows<f16>(5, 44, {7, 2});
}

struct attention_shape {
  std::int64_t heads, key_heads, size;
  cache_plan plan;
  attention_options options{};
};

/// The result of each step.
template <class T, class D>
std::vector<double> attention_on(const attention_shape& own) {
  const decoding scope;
  const key_value_cache<D> cache(own.plan);
  std::uint64_t seed = 0;
  const auto attend = [&](const std::vector<std::int64_t>& lengths) {
    const std::int64_t tokens = std::reduce(lengths.begin(), lengths.end());
    const auto next = [&](std::int64_t heads) {
      return transfer<D>(cast<T>(noise<float>({tokens, heads, own.size}, ++seed)));
    };
    const auto q = next(own.heads), k = next(own.key_heads), v = next(own.key_heads);
    attention_options options = own.options;
    options.lengths = lengths;
    return values_of(cached_attention(q, k, v, cache, options));
  };
  attend(own.plan.prompts);
  std::vector<double> all;
  const std::size_t sequences =
      own.plan.prompts.size() * static_cast<std::size_t>(own.plan.samples);
  for (std::int64_t step = 0; step < own.plan.steps; ++step)
    std::ranges::copy(attend(std::vector<std::int64_t>(sequences, 1)), std::back_inserter(all));
  return all;
}

/// The `tolerance` is for rounding the result.
template <class T>
void check_attention(const attention_shape& own, double tolerance) {
  INFO(own.heads, " heads of ", own.size);
  CHECK(relative_error(attention_on<T, test_gpu>(own), attention_on<float, host>(own)) < tolerance);
}

void check_attention() {
  check_attention<float>({5, 1, 24, {{200, 3}, 2, 2}}, 2e-6);
  check_attention<float>({2, 2, 8, {{75}, 1, 9}, {.window = 70, .softcap = 2}}, 2e-6);
  check_attention<float>({2, 1, 16, {{4}, 2, 7}, {.window = 5}}, 2e-6);
  check_attention<float>({1, 1, 256, {{37}, 1, 1}}, 2e-6);
  check_attention<float>({2, 1, 12, {{70, 2}, 1, 1}}, 2e-6);
  check_attention<bf16>({6, 2, 128, {{67}, 1, 1}}, 3e-3);
  check_attention<bf16>({7, 1, 40, {{9}, 1, 1}}, 3e-3);
  check_attention<f16>({11, 1, 64, {{5, 66}, 1, 1}}, 4e-4);
  check_attention<f16>({2, 1, 80, {{21}, 1, 1}}, 4e-4);
}

template <class T, class D>
std::vector<double> experts_on(std::size_t coding, dtype rounding, std::int64_t tokens,
                               bool decodes) {
  const auto stack = [&](const shape& extents, std::uint64_t seed) {
    return access::typed<weight<T, D>>(detail::stacked_weights(
        4,
        [&](std::int64_t i) {
          const auto own = random_codes(layouts(extents, rounding)[coding],
                                        seed + static_cast<std::uint64_t>(i));
          return access::of(weight<T, D>(transfer<D>(own)));
        },
        [](std::int64_t) { return std::string(); }));
  };
  // The budget cuts the dequantized matrices into windows.
  const experts<T, D> layer{
      stack({32, 96}, 10), stack({32, 96}, 20), stack({96, 32}, 30), {}, {}, 9000};
  std::vector<std::int32_t> chosen;
  for (std::int32_t token = 0; token < tokens; ++token) chosen.insert(chosen.end(), {3, token % 2});
  std::optional<decoding> scope;
  if (decodes) scope.emplace();
  const float shrink = coding == 2 || coding == 3 ? 256 : 4;  // so that the gate is near 1
  return values_of(layer(transfer<D>(noise<T>({tokens, 96}, 1) / shrink),
                         reshape(from_vector<std::int32_t, D>(chosen), {tokens, 2}),
                         transfer<D>(noise<float>({tokens, 2}, 2))));
}

void check_experts() {
  for (std::size_t coding = 0; coding < codings; ++coding) {
    for (const std::int64_t tokens : {1, 13}) {
      INFO("coding ", coding, ", ", tokens, " tokens");
      const auto want = experts_on<float, host>(coding, dtype::bf16, tokens, false);
      CHECK(relative_error(experts_on<float, host>(coding, dtype::bf16, tokens, true), want) <
            1e-5);
      for (const bool decodes : {false, true}) {
        const auto products = simulator::blas_gemms().f32;
        CHECK(relative_error(experts_on<float, test_gpu>(coding, dtype::bf16, tokens, decodes),
                             want) < 1e-5);
        CHECK((simulator::blas_gemms().f32 == products) == decodes);
      }
    }
  }
  for (const bool decodes : {false, true}) {
    CHECK(relative_error(experts_on<bf16, test_gpu>(0, dtype::bf16, 5, decodes),
                         experts_on<float, host>(0, dtype::bf16, 5, false)) < 1e-2);
    CHECK(relative_error(experts_on<f16, test_gpu>(1, dtype::f16, 5, decodes),
                         experts_on<float, host>(1, dtype::f16, 5, false)) < 2e-3);
  }
}

void check_sampling() {
  const auto logits = noise<float>({3, 17'003}, 1) * 3;
  const auto keys = from_vector<std::int64_t, host>({4, 5, 6});
  for (const sampling_options options :
       {sampling_options{}, {1, 40}, {0.8F, 0, 0.9F}, {2, 3000, 0.5F}}) {
    const auto want = sample_tokens(logits, keys, options);
    const auto got = sample_tokens(transfer<test_gpu>(logits), transfer<test_gpu>(keys), options);
    CHECK(to_vector(got.tokens) == to_vector(want.tokens));
    CHECK(largest_error(values_of(got.log_probs), values_of(want.log_probs)) < 1e-5);
  }
}

void check_all_on(const char* architecture) {
  simulator::present_gpus(architecture);
  check_few_rows();
  check_attention();
  check_experts();
  check_sampling();
}

}  // namespace

TEST_CASE("the decoding kernels give the results of a CPU on sm_90") { check_all_on("90"); }

TEST_CASE("the decoding kernels give the results of a CPU on sm_75") { check_all_on("75"); }

TEST_CASE("the skinny GEMM sees the same weights as dequantizing gives") {
  const auto x = noise<bf16>({3, 64}, 1);
  for (const dtype rounding : {dtype::f32, dtype::f16}) {
    for (const quant_layout& layout : layouts({20, 64}, rounding)) {
      const auto q = random_codes(layout, 2);
      const auto want = 1 + matmul_transposed(cast<float>(x), cast<float>(dequantize<bf16>(q)));
      CHECK(relative_error(few_rows_on<test_gpu>(x, {q}), values_of(want)) < 1e-6);
    }
  }
}

TEST_CASE("a NaN among FP8 codes spoils only its own output") {
  std::vector<std::uint8_t> codes(3UL * 32, 0x7E);
  codes[5] = 0x7F;
  codes[90] = 0xFF;
  auto data = std::make_shared<detail::quantized_data>(
      *access::of(random_codes(layouts({3, 32}, dtype::f32)[3], 1)));
  data->codes = access::of(from_vector<std::uint8_t, host>(codes)).value;
  const auto q = access::typed<quantized<host>>(detail::shared_quantized(data));
  const auto got = few_rows_on<test_gpu>(noise<bf16>({1, 32}, 1), {q});
  CHECK((std::isnan(got[0]) && std::isfinite(got[1]) && std::isnan(got[2])));
}
