#include <berth/detail/math/quantize.hpp>
#include <berth/io/checkpoint.hpp>
#include <berth/nn/decoding.hpp>
#include <berth/quant/weight.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include "../../benchmarks/random_codes.hpp"
#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

constexpr quant_format formats[] = {quant_format::nf4, quant_format::fp4, quant_format::int8,
                                    quant_format::fp8};

/// The values that a format can give when the largest magnitude is 1.
std::vector<double> grid_of(quant_format format) {
  std::vector<double> grid;
  for (int code = 0; code < 127; ++code) {
    const double fp8 = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
    const double size = format == quant_format::fp8 ? fp8 / 448 : (code + 1) / 127.0;
    grid.insert(grid.end(), {0, size, -size});
  }
  if (format == quant_format::int8 || format == quant_format::fp8) return grid;
  const auto levels = detail::levels_of(format);
  return {levels.begin(), levels.end()};
}

template <class D>
struct two_layers {
  BOOST_HANA_DEFINE_STRUCT(two_layers, (quantized<D>, first), (weight<float, D>, second),
                           (weight<float, D>, absent));
};

template <class X, class W>
concept Multiplies = requires(X x, W w) { matmul_transposed(x, w); };

template <class A, class B>
constexpr bool mixes() {
  constexpr bool same = std::is_same_v<A, B>;
  static_assert(Multiplies<tensor<bf16, A>, quantized<B>> == same);
  static_assert(Multiplies<tensor<bf16, A>, weight<bf16, B>> == same);
  static_assert(std::is_convertible_v<quantized<A>, quantized<B>> == same);
  static_assert(std::is_assignable_v<quantized<A>&, quantized<B>> == same);
  static_assert(std::is_convertible_v<quantized<A>, weight<bf16, B>> == same);
  static_assert(std::is_convertible_v<tensor<bf16, A>, weight<bf16, B>> == same);
  static_assert(std::is_assignable_v<weight<bf16, A>&, weight<bf16, B>> == same);
  static_assert(std::is_assignable_v<weight<bf16, A>&, quantized<B>> == same);
  return !same;
}
static_assert(mixes<gpu<0>, gpu<1>>() && mixes<cpu<0>, gpu<0>>() && mixes<cpu<0>, cpu<1>>() &&
              !mixes<gpu<1>, gpu<1>>());

}  // namespace

DEVICE_TEST("quantizing gives each value the nearest level, and a second round changes nothing") {
  std::uint64_t seed = 0;
  for (const quant_format format : formats) {
    const auto grid = grid_of(format);
    for (const shape& extents :
         {shape{1, 1}, shape{3, 7}, shape{5, 64}, shape{9, 131}, shape{0, 4}, shape{4, 0}}) {
      INFO(std::string(to_string(format)), " ", to_string(extents));
      const auto x = transpose(random_normal<float, D>({extents[1], extents[0]}, ++seed, 0, 0.02F));
      const auto q = quantize(x, format);
      CHECK(q.shape() == extents);
      CHECK(q.format() == format);
      const auto want = values_of(x);
      const auto got = values_of(dequantize<float>(q));
      REQUIRE(got.size() == want.size());
      const auto group = static_cast<std::size_t>(format <= quant_format::fp4 ? 64 : extents[1]);
      std::size_t wrong = 0;
      for (std::size_t i = 0; i < want.size(); ++i) {
        double largest = 0;
        for (std::size_t j = i / group * group; j < std::min(want.size(), (i / group + 1) * group);
             ++j)
          largest = std::max(largest, std::abs(want[j]));
        double best = HUGE_VAL;
        for (const double level : grid) best = std::min(best, std::abs(level * largest - want[i]));
        wrong += !(std::abs(std::abs(got[i] - want[i]) - best) <= 1e-6 * largest);
      }
      CHECK(wrong == 0);
      CHECK(relative_error(values_of(dequantize<float>(quantize(dequantize<float>(q), format))),
                           got) < 1e-6);
    }
  }
}

DEVICE_TEST("zeros stay zeros, and a NaN does not vanish") {
  for (const quant_format format : formats) {
    std::vector<float> values(128);
    values[70] = NAN;
    const auto got =
        to_vector(dequantize<float>(quantize(from_vector<bf16, D>(values, {2, 64}), format)));
    CHECK(std::count(got.begin(), got.begin() + 64, 0.0F) == 64);
    CHECK(!std::isfinite(got[70]));
  }
}

DEVICE_TEST("double quantization has bitsandbytes' table, codes and size") {
  const char* name = "model.layers.0.mlp.up_proj.weight";
  const auto want =
      checkpoint(fixtures() / "models/nf4-double").load_weight<float, D>(name).packed();
  const auto got = quantize(dequantize<float>(want), quant_format::nf4_double);
  CHECK(got.format() == quant_format::nf4);
  CHECK(got.bytes() == want.bytes());
  const auto& ours = *detail::access::of(got);
  const auto& theirs = *detail::access::of(want);
  CHECK(values_of(ours.codes) == values_of(theirs.codes));
  CHECK(largest_error(values_of(ours.scale_levels), values_of(theirs.scale_levels)) < 1e-7);

  const checkpoint plain(fixtures() / "models/llama-bf16", {.quantize = quant_format::nf4_double});
  const std::size_t before = memory_usage<D>().in_use;
  const auto loaded = plain.load_weight<float, D>(name);
  CHECK(memory_usage<D>().in_use - before == plain.bytes_on_device(name, dtype::f32));
}

DEVICE_TEST("double quantization adds little error, also with several outer scales or none") {
  const auto x = random_normal<float, D>({301, 131}, 1, 0, 0.02F);
  const auto error = [&](quant_format format) {
    return relative_error(values_of(dequantize<float>(quantize(x, format))), values_of(x));
  };
  CHECK(error(quant_format::nf4_double) < 1.002 * error(quant_format::nf4));
  for (const shape& extents : {shape{0, 4}, shape{1, 1}, shape{3, 64}}) {
    for (const float value : {0.0F, 2.0F}) {
      const auto same = full<float, D>(extents, value);
      CHECK(to_vector(dequantize<float>(quantize(same, parse_quant_format("nf4-double")))) ==
            to_vector(same));
    }
  }
  const auto spoiled = quantize(from_vector<float, D>({1, NAN}, {1, 2}), quant_format::nf4_double);
  CHECK(!std::isfinite(to_vector(dequantize<float>(spoiled))[1]));
}

TEST_CASE("e4m3 rounds to nearest with ties to even, and saturates") {
  for (std::uint32_t code = 0; code < 126; ++code) {
    const float middle = (detail::from_e4m3(code) + detail::from_e4m3(code + 1)) / 2;
    CHECK(detail::to_e4m3(std::nextafter(middle, 0.0F)) == code);
    CHECK(detail::to_e4m3(middle) == code + code % 2);
    CHECK(detail::to_e4m3(-std::nextafter(middle, 500.0F)) == code + 129);
  }
  CHECK(detail::from_e4m3(detail::to_e4m3(1e9F)) == 448);
}

DEVICE_TEST(
    "a quantized product and its gradient are the dequantized matrix's, which is not kept") {
  const auto plain = random_normal<float, D>({96, 200}, 1);
  const auto upstream = random_normal<float, D>({2, 3, 96}, 2);
  for (const quant_format format : formats) {
    const auto q = quantize(plain, format);
    const auto x = trainable(random_normal<float, D>({2, 3, 200}, 3));
    const auto copy = trainable(detach(x));
    const std::size_t before = memory_usage<D>().in_use;
    const auto y = matmul_transposed(x, q);
    CHECK(memory_usage<D>().in_use - before == sizeof(float) * 2 * 3 * 96);
    backward(y, upstream);
    backward(matmul_transposed(x, weight<float, D>(q)), upstream);
    for (int pass = 0; pass < 2; ++pass) {
      const auto want = matmul_transposed(copy, weight<float, D>(dequantize<float>(q)));
      CHECK(y.shape() == want.shape());
      CHECK(relative_error(values_of(y), values_of(want)) < 1e-6);
      backward(want, upstream);
    }
    CHECK(relative_error(values_of(x.grad()), values_of(copy.grad())) < 1e-6);
    const auto narrow = random_normal<bf16, D>({200}, 4);
    CHECK(values_of(matmul_transposed(narrow, q)) ==
          values_of(matmul_transposed(narrow, dequantize<bf16>(q))));
  }
}

DEVICE_TEST("transfer moves every part of a weight, also inside a struct") {
  const auto plain = random_normal<float, D>({33, 65}, 1);
  for (const quant_format format : formats) {
    const two_layers<D> here{quantize(plain, format), plain, {}};
    const std::size_t before = memory_usage<Other>().in_use;
    const two_layers<Other> there = transfer<Other>(here);
    CHECK(memory_usage<Other>().in_use - before == here.first.bytes() + here.second.bytes());
    CHECK(values_of(dequantize<float>(there.first)) == values_of(dequantize<float>(here.first)));
    CHECK(values_of(dequantize<float>(transfer<cpu<0>>(there.first))) ==
          values_of(dequantize<float>(here.first)));
    CHECK(values_of(there.second.plain()) == values_of(plain));
    CHECK(!there.absent.has_value());
  }
}

TEST_CASE("misusing a quantized weight names the cause") {
  using on = cpu<0>;
  const weight<float, on> w = quantize(zeros<float, on>({4, 8}), parse_quant_format("int8"));
  check_mentions(message_of([&] { matmul_transposed(zeros<float, on>({2, 4}), w); }),
                 {"matmul_transposed", "[2, 4]", "[4, 8]"});
  check_mentions(message_of([&] { w.plain(); }), {"quantized", "dequantize"});
  check_mentions(message_of([] { weight<float, on>(zeros<float, on>({1, 1})).packed(); }),
                 {"not quantized"});
  check_mentions(message_of([] { quantize(zeros<float, on>({4}), quant_format::nf4); }),
                 {"quantize", "[4]", "matrix"});
  check_mentions(message_of([] { quantized<on>().shape(); }), {"no value"});
  check_mentions(message_of([] { parse_quant_format("int4"); }), {"int4", "nf4"});
}

DEVICE_TEST("the fast dequantizers give each format's values for any sizes, subnormals included") {
  using benchmark::affine_layout;
  using detail::access;
  std::vector<detail::quant_layout> layouts;
  for (const dtype type : {dtype::f32, dtype::bf16, dtype::f16}) {
    for (const shape& extents : {shape{3, 2144}, shape{5, 75}}) {
      const std::int64_t row = extents[1];
      layouts.insert(layouts.end(), {{quant_format::nf4, extents, type},
                                     {quant_format::fp4, extents, type, 32, 4, 0.1F},
                                     {.format = quant_format::int8,
                                      .extents = extents,
                                      .rounding = type,
                                      .tile_columns = row},
                                     {.format = quant_format::fp8,
                                      .extents = extents,
                                      .rounding = type,
                                      .tile_rows = 2,
                                      .tile_columns = 64}});
      for (const int bits : {4, 8}) {
        for (const std::int64_t group : {16L, 24L, 96L, 128L, detail::unbounded})
          layouts.push_back(affine_layout(extents, type, bits, group, group != 128));
        layouts.push_back(affine_layout(extents, type, bits, 32, bits == 4, true));
      }
    }
    layouts.push_back(detail::fp4_layout(quant_format::nvfp4, {3, 2128}, type));
    layouts.push_back(detail::fp4_layout(quant_format::mxfp4, {3, 2144}, type));
  }
  for (const detail::quant_layout& layout : layouts) {
    INFO(layout.format, " ", layout.extents, " in blocks of ", layout.block, " through ",
         layout.rounding);
    auto data =
        std::make_shared<detail::quantized_data>(*access::of(benchmark::random_codes(layout, 1)));
    if (layout.format == quant_format::mxfp4)
      data->scale_levels = access::of(full<float, cpu<0>>({256}, 0x1p-127F)).value;
    const detail::coded_matrix codes = data->read();
    synchronize<cpu<0>>();
    std::vector<float> defined;
    defined.reserve(static_cast<std::size_t>(layout.extents.elements()));
    const std::int64_t columns = layout.extents[1];
    for (std::int64_t at = 0; at < layout.extents.elements(); ++at)
      defined.push_back(codes.values<1>(0, columns, at / columns, at % columns, 1)[0]);
    const auto q = detail::moved_to(detail::device_for<D>(), data);
    for (const dtype type : {dtype::f32, dtype::bf16, dtype::f16}) {
      // Longer rows, so that the matrix is not read as one flat row.
      const auto wide = detail::allocate(q->place(), type, {layout.extents[0], columns + 8});
      const auto part = detail::sliced(wide, 1, 0, columns);
      detail::dequantize_into(part, *q);
      std::vector<double> want;
      want.reserve(defined.size());
      for (const float value : defined) want.push_back(detail::rounded_to<1>(type, {value})[0]);
      CHECK(bool(values_of(part) == want));
      CHECK(bool(values_of(detail::dequantized(*q, type)) == want));
      if (type == dtype::f16 || layout.format == quant_format::mxfp4) continue;

      // One row is multiplied straight from the codes. Its sums are those of a larger batch.
      const auto x =
          detail::as_type(access::of(random_normal<bf16, D>({2, columns}, 1)).value, type);
      const auto product = [&](std::int64_t rows) {
        const auto y = access::of(zeros<float, D>({rows, layout.extents[0]})).value;
        const std::array weights{detail::weight_data{{}, q}};
        detail::multiply_few_rows(y, false, detail::sliced(x, 0, 0, rows), weights, nullptr);
        return values_of(detail::sliced(y, 0, 0, 1));
      };
      CHECK(product(1) == product(2));
    }
  }
  check_usage_error([] { quantize(zeros<float, D>({1, 32}), quant_format::mxfp4); },
                    {"mxfp4", "does not write"});
}
