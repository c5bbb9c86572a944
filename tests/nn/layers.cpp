#include <berth/berth.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

template <class D, class T = float>
tensor<T, D> leaf(const shape& extents, std::uint64_t seed) {
  return trainable(random_normal<T, D>(extents, seed));
}

template <class D, class T = float>
linear<T, D> adapted_layer(float dropout = 0) {
  return {leaf<D, T>({5, 67}, 1), leaf<D, T>({5}, 2),
          lora<D>{leaf<D>({3, 67}, 3), leaf<D>({5, 3}, 4), 0.5F, dropout, 9}};
}

template <class A, class B>
struct two_devices {
  BOOST_HANA_DEFINE_STRUCT(two_devices, (embedding<float, A>, table),
                           (std::vector<linear<float, B>>, layers), (tensor<float, A>, head),
                           (tensor<float, A>, frozen), (std::string, note));
};

}  // namespace

DEVICE_TEST("an embedding picks rows, and adds the gradients of repeated ids") {
  const embedding<float, D> table{trainable(reshape(arange<float, D>(8), {4, 2})), 1};
  const auto rows = table(from_vector<std::int64_t, D>({3, 0, 3, 1}, {2, 2}));
  CHECK(rows.shape() == shape{2, 2, 2});
  CHECK(to_vector(rows) == std::vector<float>{6, 7, 0, 1, 6, 7, 2, 3});
  backward(rows, rows + 1);
  CHECK(to_vector(table.weight.grad()) ==
        std::vector<float>{1, 2, 0, 0, 0, 0, 14, 16});  // row 1 is padding

  const auto wide = leaf<D>({600, 70}, 1);
  const auto ids = from_vector<std::int32_t, D>({599, 0, 512, 0, 16, 599});
  CHECK(gradient_error([&] { return embed(wide, ids); }, wide) < 1e-3);
}

DEVICE_TEST("an id outside the table is an error that names it") {
  const auto table = ones<bf16, D>({4, 3});
  check_mentions(message_of<usage_error>(
                     [&] { to_vector(embed(table, from_vector<std::int64_t, D>({0, 4, -1}))); }),
                 {"embed", "id 4", "position 1", "vocabulary of 4"});
  CHECK(to_vector(embed(table, zeros<std::int64_t, D>({1}))).size() == 3);
}

DEVICE_TEST("RMSNorm agrees with its formula, and its gradient joins a residual's") {
  for (const int width : {1, 8, 67, 2500}) {
    CAPTURE(width);
    const auto x = leaf<D>({2, 3, width}, 1);
    const rms_norm<float, D> norm{leaf<D>({width}, 2), 0.25F};
    const auto want = values_of(x / sqrt(mean(x * x, -1, keep_axis) + 0.25F) * norm.weight);
    CHECK(relative_error(values_of(norm(x)), want) < 1e-6);
    CHECK(relative_error(values_of(rms_normalize(cast<bf16>(x), cast<bf16>(norm.weight), 0.25F)),
                         want) < 6e-3);
    if (width < 100) CHECK(gradient_error([&] { return x + norm(x); }, x, norm.weight) < 1e-3);
  }
  check_mentions(message_of([] { rms_normalize(ones<float, D>({2, 3}), ones<float, D>({2})); }),
                 {"rms_norm", "[2]", "[2, 3]"});
}

DEVICE_TEST("RoPE pairs the two halves of its rotary size, and leaves the rest of a head alone") {
  const std::vector<std::int64_t> positions{0, 1, 7, 100'000};
  const std::vector<float> frequencies{1, 0.25F, 0.001F};
  const auto table =
      rotary_table(from_vector<std::int64_t, D>(positions), from_vector<float, D>(frequencies));
  const auto x = leaf<D>({2, 4, 3, 6}, 1);
  const auto in = values_of(x);
  std::vector<double> want(in.size());
  for (std::size_t i = 0; i < in.size(); ++i) {
    const double angle = static_cast<float>(positions[i / 18 % 4]) * frequencies[i % 3];
    want[i] = in[i] * std::cos(angle) + (i % 6 < 3 ? -in[i + 3] : in[i - 3]) * std::sin(angle);
  }
  CHECK(largest_error(values_of(rope(x, table)), want) < 2e-6);
  CHECK(gradient_error([&] { return rope(x, table); }, x) < 1e-3);
  check_mentions(message_of([&] { rope(ones<float, D>({5, 3, 6}), table); }),
                 {"rope", "[4, 6]", "[5, 3, 6]"});

  const auto wide = leaf<D>({4, 3, 9}, 2);
  const auto partly = concatenate(rope(slice(wide, 2, 0, 6), table), slice(wide, 2, 6, 9), 2);
  CHECK(values_of(rope(wide, table, 6)) == values_of(partly));
  CHECK(gradient_error([&] { return rope(wide, table, 6); }, wide) < 1e-3);
  CHECK(values_of(rope(wide, tensor<float, D>{}, 0)) == values_of(wide));
}

DEVICE_TEST("a linear layer adds its bias and its adapter") {
  const auto layer = adapted_layer<D>();
  const auto& [a, b] = std::tie(layer.adapter->a, layer.adapter->b);
  const auto x = leaf<D>({2, 3, 67}, 5);
  const auto base = matmul(x, transpose(layer.weight.plain())) + layer.bias;
  CHECK(relative_error(values_of(layer(x)), values_of(base + 0.5F * matmul(matmul(x, transpose(a)),
                                                                           transpose(b)))) < 1e-6);
  CHECK(gradient_error([&] { return layer(x) * layer(x); }, x, layer.weight.plain(), layer.bias,
                       layer.adapter->a, layer.adapter->b) < 1e-3);
  check_mentions(message_of([&] { layer(ones<float, D>({2, 5})); }),
                 {"linear", "[2, 5]", "[5, 67]"});
  const without_adapters off;
  CHECK(relative_error(values_of(layer(x)), values_of(base)) < 1e-6);
}

DEVICE_TEST("16-bit and quantized layers follow the float one") {
  const auto gradients = [](const auto& layer, const auto& x) {
    backward(sum(cast<float>(layer(x))));
    return values_of(concatenate(x.grad(), layer.adapter->a.grad()));
  };
  const auto want = gradients(adapted_layer<D>(), leaf<D>({4, 67}, 5));
  CHECK(relative_error(gradients(adapted_layer<D, bf16>(), leaf<D, bf16>({4, 67}, 5)), want) <
        1e-2);
  CHECK(relative_error(gradients(adapted_layer<D, f16>(), leaf<D, f16>({4, 67}, 5)), want) < 2e-3);

  auto packed = adapted_layer<D>();
  auto unpacked = adapted_layer<D>();
  packed.weight = quantize(packed.weight.plain(), quant_format::nf4);
  unpacked.weight = dequantize<float>(packed.weight.packed());
  CHECK(gradients(packed, leaf<D>({4, 67}, 5)) == gradients(unpacked, leaf<D>({4, 67}, 5)));
}

DEVICE_TEST("a new adapter changes nothing") {
  auto layer = make_linear<float, D>(9, 4, 1);
  const auto x = random_normal<float, D>({3, 9}, 2);
  const auto before = values_of(layer(x));
  layer.adapter = make_lora<D>(layer.weight.shape(), 2, 2, 3);
  CHECK(largest_error(values_of(layer(x)), before) < 1e-6);
  backward(sum(layer(x)));
  CHECK(to_scalar(amax(abs(layer.adapter->b.grad()))) > 0);
}

DEVICE_TEST("dropout keeps the mean, and a row's mask follows its key") {
  const auto kept = dropout(ones<float, D>({100, 200}), 0.25F, 1);
  CHECK(to_scalar(mean(kept == 0)) == doctest::Approx(0.25).epsilon(0.01));
  CHECK(to_scalar(amax(kept)) == doctest::Approx(1 / 0.75));
  CHECK(to_vector(kept) != to_vector(dropout(ones<float, D>({100, 200}), 0.25F, 2)));
  check_mentions(message_of([&] { dropout(kept, 1, 1); }), {"dropout", "probability 1"});

  const auto layer = adapted_layer<D>(0.5F);
  const auto x = leaf<D>({3, 67}, 5);
  const auto keys = from_vector<std::int64_t, D>({11, 12, 13});
  CHECK(gradient_error([&] { return dropout(x, 0.5F, 3); }, x) < 1e-3);
  CHECK(gradient_error([&] { return layer(x, keys); }, x, layer.adapter->a, layer.adapter->b) <
        1e-3);
  CHECK(relative_error(values_of(layer(slice(x, 0, 2, 3), slice(keys, 0, 2, 3))),
                       values_of(slice(layer(x, keys), 0, 2, 3))) < 1e-6);
  CHECK(relative_error(values_of(layer(x, keys)), values_of(layer(x))) > 0.1);
}

DEVICE_TEST("recomputing gives the same gradients, and keeps only the input") {
  const auto layer = make_linear<float, D>(32, 32, 1);
  const auto part = [&](tensor<float, D> x) {
    for (int i = 0; i < 6; ++i) x = tanh(layer(x));
    return x;
  };
  const auto run = [&](bool again, const tensor<float, D>& x) {
    layer.weight.plain().zero_grad();
    const std::size_t before = memory_usage<D>().in_use;
    const auto y = again ? recompute(part, recompute(part, x)) : part(part(x));
    const std::size_t held = memory_usage<D>().in_use - before;
    backward(sum(y));
    return std::pair(held, values_of(x.requires_grad() ? x.grad() : layer.weight.plain().grad()));
  };
  for (const bool by_input : {false, true}) {
    const auto input = [&] {
      return by_input ? leaf<D>({16, 32}, 2) : random_normal<float, D>({16, 32}, 2);
    };
    const auto plain = run(false, input());
    const auto again = run(true, input());
    CHECK(again.second == plain.second);
    CHECK(again.first == sizeof(float) * 2 * 16 * 32);
    CHECK(plain.first >= 6 * again.first);
  }
}

DEVICE_TEST("a recomputed part has its adapters on or off as in the forward pass") {
  auto layer = make_linear<float, D>(8, 8, 1);
  layer.adapter = lora<D>{leaf<D>({2, 8}, 2), leaf<D>({8, 2}, 3), 1, 0, 0};
  const auto part = [&](const tensor<float, D>& x) { return layer(x); };
  const auto gradient = [&](bool again, bool adapted) {
    const auto x = leaf<D>({4, 8}, 4);
    std::optional<without_adapters> off;
    if (!adapted) off.emplace();
    const auto y = sum(again ? recompute(part, x) : part(x));
    off.reset();
    if (adapted) off.emplace();
    backward(y);
    return values_of(x.grad());
  };
  CHECK(gradient(true, true) == gradient(false, true));
  CHECK(gradient(true, false) == gradient(false, false));
  CHECK(gradient(false, true) != gradient(false, false));
}

DEVICE_TEST("parameters finds each trainable tensor once, on any device, by its path") {
  const auto table = leaf<D>({4, 2}, 1);
  two_devices<D, Other> model{
      {table, {}}, {make_linear<float, Other>(2, 2, 2)}, table, ones<float, D>({1}), "text"};
  model.layers[0].adapter = make_lora<Other>({2, 2}, 1, 1, 3);
  const parameter_list found = parameters(boost::hana::make_tuple(model), "net");
  std::string names;
  for (const parameter& each : found) names += each.name() + " ";
  CHECK(names ==
        "net.0.table.weight net.0.layers.0.weight net.0.layers.0.bias net.0.layers.0.adapter.a "
        "net.0.layers.0.adapter.b ");
  check_mentions(message_of([&] { parameters(transfer<D>(model.layers[0]), "moved"); }),
                 {"moved.weight", "not a leaf"});
  CHECK(found[1].renamed("first").name() == "first");
  CHECK(found[1].renamed("first").values() == found[1].values());
  CHECK(found[0].values() == to_vector(found[0].as<float, D>()));
  check_mentions(message_of([&] { found[1].as<float, D>(); }),
                 {"layers.0.weight", device_name<Other>(), device_name<D>()});
}
