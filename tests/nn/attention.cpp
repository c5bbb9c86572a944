#include "attention_problem.hpp"

using namespace attention_tests;

namespace {

/// berth's own path, and the program's library if it takes this device.
template <class D>
std::vector<detail::attention_engine*> paths() {
  std::vector<detail::attention_engine*> all{nullptr};
  if (auto* fused = detail::attention_engine::of(detail::device_for<D>())) all.push_back(fused);
  return all;
}

}  // namespace

DEVICE_TEST("attention and its gradients agree with the definition") {
  const std::vector<problem> problems{{1, 1, 8, {5}},
                                      {6, 2, 7, {9, 9}},
                                      {3, 1, 1, {70}},
                                      {2, 2, 16, {128}},
                                      {4, 2, 64, {0, 17, 1, 0, 0, 33, 2, 0}},
                                      {2, 1, 8, {3, 261, 65}},
                                      {3, 1, 80, {131}},
                                      {4, 2, 8, {30, 9, 31, 12, 70, 29, 66, 10, 1, 2}}};
  for (auto* engine : paths<D>()) {
    for (const dtype type : {dtype::f32, dtype::bf16, dtype::f16}) {
      for (const problem& p : problems) check(detail::device_for<D>(), type, p, engine);
      check(detail::device_for<D>(), type, {4, 2, 16, {12, 7}}, engine, true);
    }
    if (engine != nullptr) CHECK(engine->warning() == "");
  }
}

DEVICE_TEST("a token sees neither later tokens nor other sequences") {
  const problem p{4, 2, 16, {10, 0, 20, 6}};
  for (auto* engine : paths<D>()) {
    const auto given = inputs(detail::device_for<D>(), dtype::bf16, p);
    const numbers before = run(p, given, engine)[3];
    for (const array& x : given) map_into(sliced(x, 0, 25, 1), detail::formula::copy, 0.5F);
    const numbers after = run(p, given, engine)[3];
    for (i64 token = 0; token < p.tokens(); ++token) {
      CAPTURE(token);
      const auto first = before.begin() + token * 64;
      CHECK(std::equal(first, first + 64, after.begin() + token * 64) ==
            (token < 25 || token >= 30));
    }
  }
}

DEVICE_TEST("leading axes are sequences, and only the inputs that ask get a gradient") {
  const auto q = random_normal<float, D>({2, 3, 5, 4, 6}, 1);
  const auto k = trainable(random_normal<float, D>({2, 3, 2, 5, 6}, 2));
  const auto v = random_normal<float, D>({2, 3, 5, 2, 6}, 3);
  const auto dy = random_normal<float, D>(q.shape(), 4);
  const auto y = causal_attention(q, transpose(k, 2, 3), v);
  backward(y, dy);
  const auto data = [](const tensor<float, D>& x) { return detail::access::of(x).value; };
  const results want = reference({4, 2, 6, std::vector<i64>(6, 5)},
                                 {data(q), data(transpose(k, 2, 3)), data(v), data(dy)});
  CHECK(y.shape() == q.shape());
  CHECK(testing::relative_error(values_of(data(y)), want[3]) < 2e-6);
  CHECK(testing::relative_error(values_of(data(transpose(k.grad(), 2, 3))), want[1]) < 2e-6);

  const auto none = trainable(zeros<bf16, D>({0, 2, 8}));
  backward(causal_attention(none, none, none, {0, 0}), zeros<bf16, D>({0, 2, 8}));
  CHECK(none.grad().shape() == none.shape());
}

DEVICE_TEST("attention's memory is linear in the length") {
  for (auto* engine : paths<D>()) {
    const auto peak = [&](i64 length) {
      const problem p{1, 1, 8, {length}};
      const auto given = inputs(detail::device_for<D>(), dtype::bf16, p);
      reset_peak_memory<D>();
      const std::size_t before = memory_usage<D>().in_use;
      run(p, given, engine);
      return memory_usage<D>().peak - before;
    };
    peak(128);  // a library's trial comes first
    CHECK(peak(1024) < peak(512) * 9 / 4);
  }
}

DEVICE_TEST("attention refuses shapes and lengths that do not fit") {
  const auto refusal = [](const shape& q, const shape& k, const shape& v,
                          const std::vector<i64>& lengths = {}) {
    return testing::message_of<usage_error>([&] {
      causal_attention(zeros<float, D>(q), zeros<float, D>(k), zeros<float, D>(v), lengths);
    });
  };
  const shape q{6, 4, 8};
  for (const shape& k : {shape{6, 3, 8}, {6, 0, 8}, {5, 2, 8}, {6, 2, 4}, {1, 6, 2, 8}})
    testing::check_mentions(refusal(q, k, k), {"causal_attention", to_string(k)});
  testing::check_mentions(refusal(q, q, {6, 2, 8}), {"causal_attention", "[6, 2, 8]"});
  testing::check_mentions(refusal({6, 8}, {6, 8}, {6, 8}), {"[..., tokens, heads, d]"});
  testing::check_mentions(refusal(q, q, q, {2, 3}), {"add up to 5", "6 tokens"});
  testing::check_mentions(refusal(q, q, q, {7, -1}), {"negative"});
}

DEVICE_TEST("attention with options agrees with the definition") {
  const std::vector<problem> problems = problems_with_options();
  for (auto* engine : paths<D>()) {
    for (const problem& p : problems) {
      CAPTURE(&p - problems.data());
      for (const dtype type : {dtype::f32, dtype::bf16})
        check(detail::device_for<D>(), type, p, engine);
    }
    if (engine != nullptr) CHECK(engine->warning() == "");
  }
}

DEVICE_TEST("the log-sum-exp and the gradients through it agree with the definition") {
  for (auto* engine : paths<D>()) {
    for (problem p : problems_with_options()) {
      p.lse = true;
      p.heads *= 2;
      p.key_heads *= 2;
      check(detail::device_for<D>(), engine != nullptr ? dtype::bf16 : dtype::f32, p, engine);
    }
    if (engine != nullptr) CHECK(engine->warning() == "");
  }
  // With leading axes, and with no gradient through the output.
  const auto q = trainable(random_normal<float, D>({2, 3, 2, 4}, 1));
  const auto k = trainable(random_normal<float, D>({2, 5, 1, 4}, 2));
  const auto lse = [&] { return attention_with_lse(q, k, k).log_sum_exp; };
  CHECK(lse().shape() == shape{2, 3, 2});
  CHECK(testing::gradient_error(lse, q, k) < 1e-3);
}

DEVICE_TEST("the options of attention reach it, and a step with a cache gives the last sequences") {
  const auto q = random_normal<float, D>({2, 9, 4, 6}, 1);
  const auto k = random_normal<float, D>({2, 9, 2, 6}, 2);
  const auto v = random_normal<float, D>({2, 9, 2, 6}, 3);
  const auto data = [](const tensor<float, D>& x) { return detail::access::of(x).value; };
  const auto error = [&](const tensor<float, D>& y, const problem& p) {
    return testing::relative_error(values_of(y),
                                   reference(p, {data(q), data(k), data(v), data(q)})[3]);
  };
  const auto y = scaled_dot_product_attention(q, k, v, {.causal = true, .window = 4, .softcap = 2});
  CHECK(
      error(y,
            {.heads = 4, .key_heads = 2, .size = 6, .lengths = {9, 9}, .window = 4, .softcap = 2}) <
      2e-6);
  CHECK(error(scaled_dot_product_attention(q, k, v), {4, 2, 6, {9, 9}, {9, 9}, false}) < 2e-6);
  CHECK(error(scaled_dot_product_attention(q, k, v, {.scale = 1, .lengths = {4, 14}}),
              {4, 2, 6, {4, 14}, {4, 14}, false, 0, 1}) < 2e-6);
  CHECK(error(scaled_dot_product_attention(q, k, v, {.lengths = {4, 14}, .key_lengths = {11, 7}}),
              {4, 2, 6, {4, 14}, {11, 7}, false}) < 2e-6);
  const auto last = scaled_dot_product_attention(slice(q, 1, 7, 9), k, v,
                                                 {.causal = true, .window = 4, .softcap = 2});
  CHECK(testing::relative_error(values_of(last), values_of(slice(y, 1, 7, 9))) < 2e-6);
  const auto none = zeros<float, D>({2, 0, 2, 6});
  CHECK(values_of(scaled_dot_product_attention(q, none, none)) == numbers(2UL * 9 * 4 * 6));
}

TEST_CASE("a window's work does not grow with the keys outside it") {
  using on = cpu<0>;
  // A GEMM over a NaN would spread it, even with a weight of 0.
  const auto q = random_normal<float, on>({512, 1, 8}, 1);
  const auto v = concatenate(full<float, on>({64, 1, 8}, NAN), slice(q, 0, 64, 512));
  const auto y = scaled_dot_product_attention(q, q, v, {.causal = true, .window = 32});
  CHECK(std::ranges::all_of(values_of(slice(y, 0, 128, 512)),
                            [](double x) { return std::isfinite(x); }));
}

TEST_CASE("flash attention splits a long sequence, and gives the same bits on any threads") {
  const problem p{.heads = 2, .key_heads = 1, .size = 4, .lengths = {3, 1100}, .window = 40};
  detail::device& place = detail::device_for<cpu<0>>();
  for (const dtype type : {dtype::f32, dtype::bf16}) {
    check(place, type, p, nullptr);
    const auto on_threads = [&](int threads) {
      set_threads<cpu<0>>(threads);
      return run(p, inputs(place, type, p), nullptr);
    };
    CHECK(on_threads(1) == on_threads(3));
  }
  set_threads<cpu<0>>(0);
}

DEVICE_TEST("a window's scratch does not grow with the keys outside it") {
  const auto scratch = [](const attention_options& options) {
    const auto x = ones<float, D>({2048, 1, 1});
    reset_peak_memory<D>();
    const std::size_t before = memory_usage<D>().in_use;
    scaled_dot_product_attention(x, x, x, options);
    return memory_usage<D>().peak - before;
  };
  // A CPU keeps no scores in its memory, with or without a window.
  CHECK(5 * scratch({.window = 32}) < (Cpu<D> ? std::size_t{2048} * 64 * 4 : scratch({})));
}

TEST_CASE("attention refuses options that make no sense") {
  const auto refuses = [](const shape& keys, const attention_options& options,
                          std::vector<std::string> words) {
    const auto k = zeros<float, cpu<0>>(keys);
    words.emplace_back("scaled_dot_product_attention");
    testing::check_usage_error(
        [&] { scaled_dot_product_attention(zeros<float, cpu<0>>({2, 3, 4, 8}), k, k, options); },
        words);
  };
  const shape keys{2, 5, 2, 8};
  refuses(keys, {.window = 0}, {"window is 0"});
  refuses(keys, {.scale = NAN}, {"scale"});
  refuses(keys, {.softcap = -1}, {"softcap is -1"});
  refuses(keys, {.lengths = {1, 2, 3}}, {"3 sequences of queries", "2 of keys"});
  refuses(keys, {.key_lengths = {5, 4}}, {"key_lengths add up to 9", "10 tokens"});
  refuses(keys, {.lengths = {INT64_MAX, INT64_MAX, 8}}, {"too large"});
  refuses({3, 5, 2, 8}, {}, {"[3, 5, 2, 8]"});
}
