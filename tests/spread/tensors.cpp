// Distributed tensors and parallel layers against plain ones: values, gradients, parameters and
// files.
#include <berth/berth.hpp>

#include <nlohmann/json.hpp>

#include "support/test.hpp"

using namespace berth;
using namespace testing;

namespace {

using sizes = std::vector<std::int64_t>;

template <class T, class D>
std::vector<double> values(const tensor<T, D>& x) {
  return doubles(to_vector(x));
}

/// Both functions of a [5, 4] tensor give the same, and the same gradient.
template <class D, class Distributed, class Plain>
void check_same(Distributed spread, Plain plain, const shape& extents = {5, 4}) {
  std::vector<std::vector<double>> found;
  const auto run = [&](auto f) {
    const auto x = trainable(random_normal<float, D>(extents, 1));
    const tensor<float, D> y = f(x);
    backward(y, random_normal<float, D>(y.shape(), 2));
    found.insert(found.end(), {values(y), values(x.grad())});
  };
  run(spread);
  run(plain);
  CHECK(relative_error(found[0], found[2]) < 1e-6);
  CHECK(relative_error(found[1], found[3]) < 1e-6);
}

template <class T, class... D>
struct network {
  BOOST_HANA_DEFINE_STRUCT(network, (vocab_parallel_embedding<T, D...>, table),
                           (replicated<T, D...>, gain), (column_parallel_linear<T, D...>, up),
                           (row_parallel_linear<T, D...>, down));

  auto loss(const std::vector<std::int64_t>& ids) const {
    const auto tokens = replicate<D...>(from_vector<std::int64_t, detail::first_of<D...>>(ids));
    const auto inner =
        on_each([](const auto& x) { return tanh(x); }, up(replicate(table(tokens)) * gain));
    return sum_on<detail::first_of<D...>>(
        linear_cross_entropy(replicate(down(inner)), table.weight, tokens, {.shift = true}));
  }
};

template <class D>
struct plain_network {
  BOOST_HANA_DEFINE_STRUCT(plain_network, (embedding<float, D>, table), (tensor<float, D>, gain),
                           (linear<float, D>, up), (linear<float, D>, down));

  static plain_network made() {
    return {{trainable(random_normal<float, D>({7, 4}, 1)), 5},
            trainable(random_normal<float, D>({4}, 2)),
            make_linear<float, D>(4, 5, 3),
            make_linear<float, D>(5, 4, 4)};
  }

  auto loss(const std::vector<std::int64_t>& ids) const {
    const auto tokens = from_vector<std::int64_t, D>(ids);
    return linear_cross_entropy(down(tanh(up(table(tokens) * gain))), table.weight, tokens,
                                {.shift = true});
  }
};

template <class D, class Model>
std::vector<double> train(const Model& model, adamw& optimizer, int steps) {
  std::vector<double> log;
  for (int step = 0; step < steps; ++step) {
    const auto loss = model.loss({0, 6, 3, 4, 5, 2, 3, 1});
    backward(loss);
    log.insert(log.end(),
               {to_scalar(loss), to_scalar(clip_grad_norm<D>(optimizer.parameters(), 0.5F))});
    optimizer.step();
    optimizer.zero_grad();
  }
  return log;
}

}  // namespace

DEVICE_TEST("every conversion between placements keeps the value and the gradient") {
  const auto same = [](const auto& x) { return x * 1; };
  for (const sizes& cut : {sizes{}, sizes{0, 5}, sizes{4, 1}}) {
    const auto rows = [&](const auto& x) { return shard<D, Other>(x, 0, cut); };
    check_same<D>([&](const auto& x) { return join_on<D>(shard(shard(rows(x), -1), 1, {1, 3})); },
                  same);
    check_same<D>([&](const auto& x) { return transfer<D>(join_on<Other>(replicate(rows(x)))); },
                  same);
    check_same<D>([&](const auto& x) { return join_on<D>(shard(as_partial(rows(x)), 1)); }, same);
    check_same<D>([&](const auto& x) { return join_on<D>(shard(replicate<D, Other>(x), 0, cut)); },
                  same);
  }
  const auto tripled = [](const auto& x) {
    return transfer<D>(join_on<Other>(
        replicate(as_partial(x, transfer<Other>(x)) + as_partial(replicate<D, Other>(x)))));
  };
  for (const shape& extents : {shape{}, shape{5, 4}, shape{3, Cpu<D> ? 30'001 : 9}})
    check_same<D>(tripled, [](const auto& x) { return 3 * x; }, extents);
  const auto parts = shard<D, Other>(ones<float, D>({5, 4}), -2);
  CHECK((parts.sizes() == sizes{3, 2} && parts.axis() == 0 && parts.shape() == shape{5, 4}));
  CHECK(part_on<Other>(parts).shape() == shape{2, 4});
}

DEVICE_TEST("functions on each part, and arithmetic, are those of the whole") {
  const auto product = [](const auto& a, const auto& b) { return matmul_transposed(a, b); };
  check_same<D>(
      [&](const auto& x) {
        const auto columns = shard<D, Other>(x, 1, {1, 3});
        auto gram = sum_of_each(product, 2 * columns + 1,
                                on_each([](const auto& a) { return exp(a); }, columns));
        gram -= as_partial(on_each(1, product, replicate(columns), shard(columns, 0))) / 4;
        return sum_on<D>(-gram * replicate<D, Other>(sum(x)));
      },
      [&](const auto& x) { return -(product(2 * x + 1, exp(x)) - product(x, x) / 4) * sum(x); });
}

TEST_CASE("terms of 16 bits are added in float") {
  using many = cpu<0>;
  const auto terms =
      as_partial(full<bf16, many>({}, 256), ones<bf16, cpu<1>>({}), ones<bf16, cpu<2>>({}));
  CHECK(values(sum_on<many>(terms)) == std::vector{258.0});
}

TEST_CASE("parts that do not fit are refused by name") {
  using A = cpu<0>;
  using B = cpu<1>;
  const auto x = ones<float, A>({4, 4});
  const auto rows = shard<A, B>(x, 0);
  check_usage_error([&] { shard<A, B>(x, 2); }, {"no axis 2"});
  check_usage_error([&] { shard<A, B>(x, 0, {1, 2}); }, {"add up to 3"});
  check_usage_error([&] { shard<A, B>(x, 0, {4}); }, {"1 sizes for 2 devices"});
  check_usage_error([&] { sharded<float, A, B>(0, x, ones<float, B>({4, 3})); },
                    {"only along axis 0"});
  check_usage_error([&] { as_partial(x, ones<float, B>({4})); }, {"not one shape"});
  check_usage_error([&] { return rows + shard<A, B>(x, 1); }, {"axes -2 and -1"});
  check_usage_error([&] { return rows + shard<A, B>(x, 0, {1, 3}); }, {"sizes()"});
  check_usage_error([&] { on_each([](const auto& part) { return sum(part); }, rows); },
                    {"sum_of_each"});
  check_usage_error([&] { join_on<A>(sharded<float, A, B>{}); }, {"no value"});
}

DEVICE_TEST("a parallel model trains, saves and resumes as the plain one does") {
  const scratch_folder folder;
  const auto plain = plain_network<D>::made();
  save_model(folder.path() / "start", plain, nlohmann::json::object());
  network<float, D, Other> split;
  load_model(split, checkpoint(folder.path() / "start"));
  split.table.padding_id = 5;
  CHECK((split.up.weight.sizes() == sizes{3, 2} && split.down.weight.axis() == 1));

  adamw plain_steps(parameters(plain), {.learning_rate = 0.1}),
      split_steps(parameters(split), {.learning_rate = 0.1});
  CHECK(relative_error(train<D>(split, split_steps, 3), train<D>(plain, plain_steps, 3)) < 1e-5);

  // Each takes up the other's state, and then the other's weights.
  training_state::save(folder.path() / "plain", plain_steps);
  training_state::save(folder.path() / "split", split_steps);
  const auto want = train<D>(plain, plain_steps, 2);
  train<D>(split, split_steps, 1);
  training_state(folder.path() / "split").restore(plain_steps);
  training_state(folder.path() / "plain").restore(split_steps);
  CHECK(relative_error(train<D>(plain, plain_steps, 2), want) < 1e-5);
  CHECK(relative_error(train<D>(split, split_steps, 2), want) < 1e-5);

  save_model(folder.path() / "end", split, nlohmann::json::object());
  auto other = plain_network<D>::made();
  load_model(other, checkpoint(folder.path() / "end"));
  CHECK(relative_error(values(other.loss({1, 2, 6})), values(plain.loss({1, 2, 6}))) < 1e-5);
  load_model(split, checkpoint(folder.path() / "start"));
  CHECK(relative_error(values(split.loss({1, 2, 6})),
                       values(plain_network<D>::made().loss({1, 2, 6}))) < 1e-5);
  check_mentions(message_of([&] { to_scalar(split.loss({1, 7})); }), {"7"});
  message_of([] { synchronize<Other>(); });  // each shard has met it
}

TEST_CASE("a checkpoint's matrix loads straight into its shards, in every format") {
  using A = cpu<0>;
  using B = cpu<1>;
  using C = cpu<2>;
  const char* name = "model.layers.0.mlp.down_proj.weight";
  const auto whole = [](const auto& w) {
    return w.is_quantized() ? dequantize<float>(w.packed()) : w.plain();
  };
  const auto check = [&](const char* model, std::optional<quant_format> format, int axis) {
    INFO(std::string(model), " along ", axis);
    const checkpoint source(fixtures() / "models" / model, {.quantize = format});
    reset_peak_memory<C>();
    const std::size_t before = memory_usage<C>().in_use;
    const auto parts = load_sharded_weight<float, A, B, C>(source, name, axis);
    // An empty array takes a byte.
    if (!format) CHECK(memory_usage<C>().peak - before <= part_on<C>(parts).bytes() + 2);
    CHECK(parts.is_quantized() == source.is_quantized(name));
    CHECK(values(join_on<A>(on_each(whole, parts))) ==
          values(whole(source.load_weight<float, A>(name))));
    CHECK(values(join_on<A>(load_sharded<float, A, B, C>(source, name, axis))) ==
          values(source.load<float, A>(name)));
  };
  for (const int axis : {0, 1}) {
    for (const char* model :
         {"llama-bf16", "fp4", "fp8-block", "fp8-block-ragged", "fp8-channel", "fp8-tensor", "int8",
          "nf4-double", "nf4-plain", "nf4-sharded", "nf4-storage-bf16"}) {
      const checkpoint source(fixtures() / "models" / model);
      const bool whole_blocks = source.shape_of(name)[1] % 64 == 0;
      if (axis == 1 && !whole_blocks && std::string_view(model).find('4') != std::string_view::npos)
        check_usage_error([&] { load_sharded_weight<float, A, B, C>(source, name, 1); },
                          {name, "only along axis 0"});
      else
        check(model, {}, axis);
    }
  }
  for (const quant_format format : {quant_format::nf4, quant_format::int8})
    check("llama-bf16", format, 0);
}

TEST_CASE("quantized shards serve the parallel layers and the split loss") {
  using A = cpu<0>;
  using B = cpu<1>;
  const scratch_folder folder;
  const linear<float, A> up{random_normal<float, A>({192, 64}, 1), {}, {}},
      down{random_normal<float, A>({64, 192}, 2), {}, {}};
  save_model(folder.path(), std::map<std::string, linear<float, A>>{{"up", up}, {"down", down}},
             nlohmann::json::object());
  const checkpoint source(folder.path(), {.quantize = quant_format::nf4});
  const row_parallel_linear<float, A, B> rows{
      load_sharded_weight<float, A, B>(source, "down.weight", 1), {}};
  CHECK(rows.weight.sizes() == sizes{128, 64});
  const column_parallel_linear<float, A, B> columns{
      load_sharded_weight<float, A, B>(source, "up.weight", 0, rows.weight.sizes()), {}};
  check_usage_error([&] { load_sharded_weight<float, A, B>(source, "down.weight", 1, {96, 96}); },
                    {"multiples of 64"});
  const auto labels = from_vector<std::int64_t, A>({0, 127, 128, 191, 5});
  const auto first = source.load_weight<float, A>("up.weight"),
             second = source.load_weight<float, A>("down.weight");
  const auto x = random_normal<float, A>({5, 64}, 3, 0, 0.002F);
  const auto hidden = replicate(rows(columns(replicate<A, B>(x))));
  const auto want =
      token_log_probs(matmul_transposed(matmul_transposed(x, first), second), first, labels);
  CHECK(relative_error(
            values(sum_on<A>(token_log_probs(hidden, columns.weight, replicate<A, B>(labels)))),
            values(want)) < 1e-5);
}

TEST_CASE("a replicated tensor shares no memory, so its copies stay equal") {
  using A = cpu<0>;
  using B = cpu<1>;
  const auto source = ones<float, B>({2});
  const auto kept = replicate<A, B>(source);
  const auto first = trainable(kept), second = trainable(kept);
  backward(sum(join_on<A>(first - second)));
  sgd(parameters(std::tuple(first, second)), {.learning_rate = 0.5}).step();
  transfer(zeros<float, B>({2}), source);
  for (const auto& [x, want] : {std::pair(first, 0.5), {second, 1.5}, {kept, 1.0}}) {
    CHECK(values(join_on<A>(x)) == std::vector(2, want));
    CHECK(values(join_on<B>(x)) == std::vector(2, want));
  }
}

TEST_CASE(
    "load_model shards quantized layers so that they fit, and their parameters can be saved") {
  using A = cpu<0>;
  using B = cpu<1>;
  const scratch_folder folder;
  const plain_network<A> plain{{random_normal<float, A>({7, 64}, 1), {}},
                               ones<float, A>({64}),
                               make_linear<float, A>(64, 192, 3),
                               make_linear<float, A>(192, 64, 4)};
  save_model(folder.path() / "start",
             std::map<std::string, linear<float, A>>{{"up", plain.up}, {"down", plain.down}},
             nlohmann::json::object());
  network<float, A, B> split;
  load_model(split, checkpoint(folder.path() / "start", {.quantize = quant_format::nf4}),
             {.allow_missing = true});
  CHECK(sum_on<A>(split.down(split.up(replicate<A, B>(ones<float, A>({3, 64}))))).shape() ==
        shape{3, 64});
  save_model(folder.path() / "end", parameters(split), nlohmann::json::object());
  CHECK(values(checkpoint(folder.path() / "end").load<float, A>("up.bias")) ==
        values(plain.up.bias));
}
