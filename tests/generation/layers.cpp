// The KV cache and the GEMM of few rows, against the layers that training uses.
#include <berth/berth.hpp>

#include "support/test.hpp"

using namespace berth;
using namespace testing;

namespace {

template <class D>
tensor<float, D> wavy(const shape& extents, float phase) {
  std::vector<float> values(static_cast<std::size_t>(extents.elements()));
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = std::sin(phase + static_cast<float>(i * i % 1009));
  return reshape(from_vector<float, D>(values), extents);
}

template <class D>
std::size_t bytes_for(const cache_plan& plan, const attention_options& options = {}) {
  const decoding scope;
  const key_value_cache<D> cache(plan);
  const auto x = zeros<float, D>({plan.prompts[0], 2, 16});
  cached_attention(x, x, x, cache, options);
  return cache.bytes();
}

}  // namespace

DEVICE_TEST("a step through the cache is the last row of causal attention") {
  constexpr std::int64_t prompt = 130, steps = 7;
  const auto q = wavy<D>({prompt + steps, 4, 12}, 1);
  const auto k = wavy<D>({prompt + steps, 2, 12}, 2), v = wavy<D>({prompt + steps, 2, 12}, 3);
  for (const attention_options& options :
       {attention_options{}, {.window = 3}, {.window = 100, .scale = 0.7F, .softcap = 2}}) {
    const auto [whole, whole_lse] =
        cached_attention_with_lse(q, k, v, key_value_cache<D>{}, options);
    for (const std::int64_t samples : {1, 2}) {
      const decoding scope;
      const key_value_cache<D> cache({{prompt}, samples, steps});
      const auto start = [&](const auto& x) { return slice(x, 0, 0, prompt); };
      cached_attention(start(q), start(k), start(v), cache, options);
      for (std::int64_t t = prompt; t < prompt + steps; ++t) {
        const auto row = [&](const auto& x) {
          return slice(x, 0, t, t + 1) + zeros<float, D>({samples, 1, 1});
        };
        const auto [got, lse] = cached_attention_with_lse(row(q), row(k), row(v), cache, options);
        CHECK(largest_error(doubles(to_vector(lse)),
                            doubles(to_vector(row(reshape(whole_lse, {-1, 4, 1}))))) < 1e-5);
        CHECK(largest_error(doubles(to_vector(got)), doubles(to_vector(row(whole)))) < 1e-5);
      }
    }
  }
}

DEVICE_TEST("a step through a 16-bit cache agrees with float32, whatever the head's size") {
  constexpr std::int64_t prompt = 300;  // more keys than a split has
  const auto check = [&]<class T>(T /*type*/, std::int64_t heads, std::int64_t size, double limit) {
    CAPTURE(size);
    const auto q = cast<T>(wavy<D>({prompt + 1, heads, size}, 1));
    const auto k = cast<T>(wavy<D>({prompt + 1, 1, size}, 2));
    const auto v = cast<T>(wavy<D>({prompt + 1, 1, size}, 3));
    const auto start = [&](const auto& x) { return slice(x, 0, 0, prompt); };
    const auto last = [&](const auto& x) { return slice(x, 0, prompt, prompt + 1); };
    const auto [want, want_lse] =
        attention_with_lse(cast<float>(last(q)), cast<float>(k), cast<float>(v));
    const decoding scope;
    const key_value_cache<D> cache({{prompt}, 1, 1});
    cached_attention(start(q), start(k), start(v), cache);
    const auto [out, lse] = cached_attention_with_lse(last(q), last(k), last(v), cache);
    const auto got = cast<float>(out);
    CHECK(relative_error(doubles(to_vector(lse)), doubles(to_vector(want_lse))) < limit);
    CHECK(relative_error(doubles(to_vector(got)), doubles(to_vector(want))) < limit);
  };
  check(bf16{}, 1, 64, 0x1p-8);
  check(bf16{}, 5, 80, 0x1p-8);
  check(f16{}, 3, 32, 0x1p-11);
}

DEVICE_TEST("a transferred cache goes on from the same keys, apart from the first") {
  const decoding scope;
  const key_value_cache<D> cache({{5}, 1, 1});
  const auto prompt = wavy<D>({5, 1, 8}, 1), x = wavy<D>({1, 1, 8}, 2);
  cached_attention(prompt, prompt, prompt, cache);
  const auto there = transfer<Other>(cache);
  const auto y = transfer<Other>(x);
  CHECK(to_vector(cached_attention(y, y, y, there)) == to_vector(cached_attention(x, x, x, cache)));
}

TEST_CASE("a cache holds a prompt once for all its samples, and only a layer's window") {
  constexpr std::size_t token = 2UL * 2 * 16 * sizeof(float), sequence = 48;
  CHECK(bytes_for<cpu<0>>({{500}, 1, 20}) == 520 * token + sequence);
  CHECK(bytes_for<cpu<0>>({{500}, 8, 20}) == (500 + 8 * 20) * token + 8 * sequence);
  CHECK(bytes_for<cpu<0>>({{500}, 1, 900}, {.window = 16}) == 16 * token + sequence);
  CHECK(bytes_for<cpu<0>>({{500}, 8, 900}, {.window = 16}) == (15 + 8 * 16) * token + 8 * sequence);
}

TEST_CASE("a cache refuses what its plan does not have") {
  using D = cpu<0>;
  const key_value_cache<D> cache({{3}, 1, 1});
  const auto attend = [&](std::int64_t tokens, std::int64_t size = 8) {
    const auto x = zeros<float, D>({tokens, 1, size});
    cached_attention(x, x, x, cache);
  };
  check_usage_error([&] { attend(3); }, {"no gradient", "decoding"});
  const decoding scope;
  check_usage_error([&] { attend(2); }, {"no prompt of 2 tokens"});
  attend(3);
  check_usage_error([&] { attend(2); }, {"1 sequences", "2 tokens"});
  check_usage_error([&] { attend(1, 16); }, {"a cache of its own"});
  check_usage_error([&] { cache.keep({1}); }, {"keep has 1"});
  attend(1);
  check_usage_error([&] { attend(1); }, {"full"});
}

DEVICE_TEST("few rows are multiplied with a quantized weight without a copy of it") {
  using enum quant_format;
  for (const quant_format format : {nf4, nf4_double, fp4, int8, fp8}) {
    for (const std::int64_t inputs : {256, 200}) {
      const linear<float, D> layer{quantize(wavy<D>({34, inputs}, 1), format), {}, {}};
      for (const std::int64_t rows : {1, 5}) {
        INFO(std::string(to_string(format)), " ", rows, " x ", inputs);
        const auto x = wavy<D>({rows, inputs}, 2);
        const auto want = doubles(to_vector(layer(x)));
        const decoding scope;
        reset_peak_memory<D>();
        const std::size_t before = memory_usage<D>().in_use;
        CHECK(relative_error(doubles(to_vector(layer(x))), want) < 1e-6);
        CHECK(memory_usage<D>().peak - before < static_cast<std::size_t>(34 * inputs));
      }
    }
  }
}

TEST_CASE("few rows in any type agree with float32, and a row's bits do not depend on the others") {
  using D = cpu<0>;
  const auto check = [&]<class T>(T /*type*/, std::optional<quant_format> format, double limit) {
    for (const std::int64_t inputs : {192, 96, 7}) {
      INFO(detail::text(dtype_of<T>, " ", format ? to_string(*format) : "plain", " ", inputs));
      const auto w = cast<T>(wavy<D>({150, inputs}, 1));
      const auto x = cast<T>(wavy<D>({7, inputs}, 2));
      const auto layer =
          format ? linear<T, D>{quantize(w, *format), {}, {}} : linear<T, D>{w, {}, {}};
      const auto values = format ? dequantize<T>(quantize(w, *format)) : w;
      const auto want = matmul(cast<float>(x), transpose(cast<float>(values), 0, 1));
      const decoding scope;
      const auto got = cast<float>(layer(x));
      CHECK(relative_error(doubles(to_vector(got)), doubles(to_vector(want))) < limit);
      CHECK(to_vector(cast<float>(layer(slice(x, 0, 5, 6)))) == to_vector(slice(got, 0, 5, 6)));
    }
  };
  using enum quant_format;
  for (const auto format :
       std::vector<std::optional<quant_format>>{{}, nf4, nf4_double, int8, fp8}) {
    check(float{}, format, 1e-6);
    check(bf16{}, format, 0x1p-8);
    check(f16{}, format, 0x1p-11);
  }
}
