// Routers and experts against a plain loop over the experts.
#include <berth/berth.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

constexpr std::int64_t all_experts = 5, hidden_size = 12, expert_width = 9, lora_rank = 3;

template <class T, class D>
tensor<T, D> noise(const shape& extents, std::uint64_t seed) {
  return cast<T>(cast<bf16>(random_normal<float, D>(extents, seed, 0, 0.4F)));
}

template <class T, class D>
experts<T, D> trained_experts(std::int64_t count = all_experts, std::int64_t width = expert_width,
                              std::int64_t hidden = hidden_size) {
  const auto adapter = [&](std::int64_t out, std::int64_t in, std::uint64_t seed) {
    return lora<D>{trainable(noise<float, D>({count * lora_rank, in}, seed)),
                   trainable(noise<float, D>({out, count * lora_rank}, seed + 1)), 0.5F, 0, 0};
  };
  return {trainable(noise<T, D>({count, width, hidden}, 1)),
          trainable(noise<T, D>({count, width, hidden}, 2)),
          trainable(noise<T, D>({count, hidden, width}, 3)),
          adapter(2 * width, hidden, 4),
          adapter(hidden, width, 6),
          {}};
}

enum class form : std::uint8_t { separate, fused, interleaved };

/// `fused` has GeGLU, and `interleaved` all that gpt-oss has. Both have biases.
template <class T, class D>
experts<T, D> in_form(experts<T, D> layer, form kind) {
  if (kind == form::separate) return layer;
  layer.inputs_first = kind == form::interleaved;
  const auto stored = [&](const tensor<T, D>& w) {
    return trainable(contiguous(detach(layer.inputs_first ? transpose(w) : w)));
  };
  const auto both = concatenate(layer.gate.plain(), layer.up.plain(), 1);
  layer.gate_up_bias = trainable(noise<T, D>({layer.size(), both.shape()[1]}, 20));
  layer.down_bias = trainable(noise<T, D>({layer.size(), both.shape()[2]}, 21));
  layer.gate = stored(both);
  layer.up = weight<T, D>{};
  layer.down = stored(layer.down.plain());
  // In 16 bits, rounding would carry some values across a limit.
  const float limit = std::is_same_v<T, float> ? 0.7F : 100;
  layer.gating = layer.inputs_first ? expert_gate{gate_activation::silu, 1.702F, limit, 1, true}
                                    : expert_gate{gate_activation::gelu_tanh};
  return layer;
}

using on_host = tensor<float, cpu<0>>;

/// Every expert takes every token, and an adapter is added to its matrix as peft does it.
on_host by_a_loop(const experts<float, cpu<0>>& layer, const on_host& x,
                  const tensor<std::int32_t, cpu<0>>& chosen, const on_host& weights) {
  on_host y = x * 0;
  for (std::int64_t e = 0; e < layer.size(); ++e) {
    const auto own = [&](const auto& stack) {
      const on_host matrix = squeeze(slice(stack.plain(), 0, e, e + 1), 0);
      return layer.inputs_first ? transpose(matrix) : matrix;
    };
    const auto change = [&](const lora<cpu<0>>& adapter) {
      const auto b = slice(reshape(adapter.b, {-1, lora_rank, layer.size()}), 2, e, e + 1);
      return adapter.scale *
             matmul(squeeze(b, 2), slice(adapter.a, 0, e * lora_rank, (e + 1) * lora_rank));
    };
    const auto apply = [&](const on_host& in, const on_host& matrix, const on_host& bias) {
      const on_host out = matmul_transposed(in, matrix);
      return bias.has_value() ? out + slice(bias, 0, e, e + 1) : out;
    };
    const on_host inner =
        layer.up.has_value() ? concatenate(own(layer.gate), own(layer.up)) : own(layer.gate);
    const on_host both =
        apply(x, inner + change(layer.gate_up_adapter.value()), layer.gate_up_bias);
    const expert_gate& rule = layer.gating;
    const std::int64_t width = both.shape()[1] / 2;
    const auto half = [&](std::int64_t i) {
      const on_host part =
          rule.interleaved ? squeeze(slice(reshape(both, {x.shape()[0], width, 2}), 2, i, i + 1), 2)
                           : slice(both, 1, i * width, (i + 1) * width);
      return where(part > rule.limit, rule.limit, part);
    };
    const on_host gate = half(0), up = half(1);
    const on_host slope = rule.activation == gate_activation::silu
                              ? rule.alpha * gate
                              : 1.5957691F * (gate + 0.044715F * gate * gate * gate);
    const auto product =
        gate * sigmoid(slope) * (where(up < -rule.limit, -rule.limit, up) + rule.up_offset);
    const auto share = unsqueeze(sum(where(chosen == e, weights, 0), 1), 1);
    y = y + share * apply(product, own(layer.down) + change(layer.down_adapter.value()),
                          layer.down_bias);
  }
  return y;
}

/// The result, and the gradients of all that goes into it after two passes.
template <class T, class D, class Run>
std::vector<std::vector<double>> outcome_of(const parameter_list& all, std::int64_t hidden,
                                            const std::vector<std::int32_t>& choices,
                                            const Run& run) {
  const std::int64_t tokens = std::ssize(choices) / 2;
  const auto x = trainable(noise<T, D>({tokens, hidden}, 10));
  const auto weights = trainable(noise<float, D>({tokens, 2}, 11));
  const auto chosen = reshape(from_vector<std::int32_t, D>(choices), {tokens, 2});
  tensor<T, D> y;
  for (const std::uint64_t seed : {12U, 13U})
    backward(y = run(x, chosen, weights), noise<T, D>(x.shape(), seed));
  std::vector found{values_of(y), values_of(x.grad()), values_of(weights.grad())};
  for (const parameter& each : all) found.push_back(doubles(each.gradient()));
  return found;
}

void check_close(const std::vector<std::vector<double>>& got,
                 const std::vector<std::vector<double>>& want, double tolerance) {
  REQUIRE(got.size() == want.size());
  for (std::size_t i = 0; i < got.size(); ++i) {
    CAPTURE(i);
    CHECK((got[i] == want[i] || relative_error(got[i], want[i]) < tolerance));
  }
}

std::vector<std::int32_t> choices_of(int tokens, const std::function<int(int)>& first, int second) {
  std::vector<std::int32_t> all;
  for (int token = 0; token < tokens; ++token) all.insert(all.end(), {first(token), second});
  return all;
}

template <class T, class D>
void check_against_loop(const std::vector<std::int32_t>& choices, double tolerance,
                        std::int64_t width = expert_width, std::int64_t hidden = hidden_size,
                        form kind = form::separate) {
  auto plain = in_form(trained_experts<float, cpu<0>>(all_experts, width, hidden), kind);
  plain.gating = in_form(trained_experts<T, D>(1, 1, 1), kind).gating;
  const auto want =
      outcome_of<float, cpu<0>>(parameters(plain), hidden, choices,
                                [&](const auto&... in) { return by_a_loop(plain, in...); });
  const auto run = [&](std::optional<std::size_t> scratch) {
    auto layer = in_form(trained_experts<T, D>(all_experts, width, hidden), kind);
    layer.scratch_bytes = scratch;
    return outcome_of<T, D>(parameters(layer), hidden, choices, layer);
  };
  const auto got = run({});
  check_close(got, want, tolerance);
  check_close(run(1), want, tolerance);
  CHECK(run({}) == got);
}

}  // namespace

DEVICE_TEST("experts have the gradients of a plain loop, however the tokens are spread") {
  const auto spread = choices_of(140, [](int token) { return token * token % 7 % 4; }, 4);
  check_against_loop<float, D>(spread, 1e-5);
  check_against_loop<float, D>(choices_of(33, [](int) { return 3; }, 3), 1e-5);
  check_against_loop<float, D>({4, 1}, 1e-5);
  check_against_loop<float, D>({}, 1e-5);
  const auto some = choices_of(40, [](int token) { return token % 3; }, 4);
  check_against_loop<bf16, D>(some, 2e-2, 8, 16);
  check_against_loop<f16, D>(some, 3e-3);
}

DEVICE_TEST("so do fused experts, with biases, GeGLU, or a clamped gate and their inputs first") {
  const auto some = choices_of(40, [](int token) { return token % 3; }, 4);
  for (const form kind : {form::fused, form::interleaved}) {
    check_against_loop<float, D>(some, 1e-5, 75, hidden_size, kind);
    check_against_loop<float, D>({}, 1e-5, expert_width, hidden_size, kind);
    check_against_loop<bf16, D>(some, 2e-2, 16, 16, kind);
  }
  const auto moved = transfer<Other>(in_form(trained_experts<float, D>(), form::interleaved));
  CHECK((moved.gating.limit == 0.7F && moved.inputs_first && moved.down_bias.has_value()));
}

DEVICE_TEST("quantized experts compute with their values, within any scratch") {
  using enum quant_format;
  const auto choices = choices_of(Cpu<D> ? 40 : 2, [](int token) { return token % 2 * 2; }, 3);
  for (const quant_format format : {nf4, nf4_double, fp4, int8, fp8}) {
    INFO(std::string(to_string(format)));
    const auto stack = [&](const shape& extents, std::uint64_t seed) {
      std::vector<weight<float, Other>> all;
      while (all.size() < all_experts)
        all.emplace_back(quantize(noise<float, Other>(extents, seed++), format));
      return transfer<D>(stack_weights(all));
    };
    experts<float, D> packed{
        stack({20, 72}, 1), stack({20, 72}, 11), stack({72, 20}, 21), {}, {}, {}};
    const auto values = [](const weight<float, D>& w) { return dequantize<float>(w.packed()); };
    const experts<float, D> plain{
        values(packed.gate), values(packed.up), values(packed.down), {}, {}, {}};
    const auto want = outcome_of<float, D>({}, 72, choices, plain);
    for (const std::size_t scratch : {1U, 14'000U, 1U << 20}) {
      packed.scratch_bytes = scratch;
      check_close(outcome_of<float, D>({}, 72, choices, packed), want, 1e-5);
    }
  }
}

TEST_CASE("the scratch for dequantizing stays within its budget") {
  using D = cpu<0>;
  const std::vector<weight<float, D>> matrices(
      16, quantize(noise<float, D>({128, 128}, 1), quant_format::nf4));
  const auto stack = stack_weights(matrices);
  const experts<float, D> layer{stack, stack, stack, {}, {}, 100'000};
  const auto x = noise<float, D>({16, 128}, 2);
  const auto chosen = reshape(arange<std::int32_t, D>(16), {16, 1});
  reset_peak_memory<D>();
  const std::size_t before = memory_usage<D>().in_use;
  layer(x, chosen, ones<float, D>({16, 1}));
  // Beside it are four arrays of rows and the tables. The whole stack would take 1 MiB.
  CHECK(memory_usage<D>().peak - before <= 100'000 + 4 * 4 * 16 * 128 + 2048);
}

DEVICE_TEST("sharded experts give what those on one device do") {
  const auto choices = choices_of(20, [](int token) { return token % 3; }, 4);
  auto whole = trained_experts<float, D>();
  whole.gate_up_adapter = whole.down_adapter = std::nullopt;
  const auto want = outcome_of<float, D>(parameters(whole), hidden_size, choices, whole);
  for (const std::int64_t cut : {0, 2}) {
    for (const weight<float, D>& each : {whole.gate, whole.up, whole.down})
      each.plain().zero_grad();
    const auto part = [&]<class On>(On, std::int64_t first, std::int64_t end) {
      const auto own = [&](const auto& w) { return transfer<On>(slice(w.plain(), 0, first, end)); };
      return experts<float, On>{own(whole.gate), own(whole.up), own(whole.down), {}, {}, {}};
    };
    const auto run = [&](const auto& x, const auto& chosen, const auto& weights) {
      const sharded_experts<float, D, Other> layer{
          {part(D{}, 0, cut), part(Other{}, cut, all_experts)}};
      return sum_on<D>(
          layer(replicate<D, Other>(x), replicate<D, Other>(chosen), replicate<D, Other>(weights)));
    };
    check_close(outcome_of<float, D>(parameters(whole), hidden_size, choices, run), want, 1e-5);
  }
}

DEVICE_TEST("a router's weights and auxiliary loss are those of a softmax and topk") {
  for (const bool renormalize : {false, true}) {
    const auto found = [&](auto make) {
      const auto logits = trainable(random_normal<float, D>({7, 70}, 1));
      const auto [chosen, weights, loss] = make(logits);
      backward(sum(weights * noise<float, D>({7, 3}, 2)) + loss);
      return std::vector{values_of(chosen), values_of(weights), values_of(loss),
                         values_of(logits.grad())};
    };
    const auto own = [&](const auto& logits) {
      const routing<D> routes = route(logits, 3, renormalize);
      return std::tuple(routes.chosen, routes.weights, balance_loss(routes, {5, 0, 2}));
    };
    const auto composed = [&](const auto& logits) {
      const auto p = softmax(logits);
      const auto [weights, chosen] = topk(p, 3);
      const auto taken = sum(one_hot<float>(chosen, 70), 1);
      const auto term = [&](std::int64_t first, std::int64_t end) {
        return 70 * sum(mean(slice(taken, 0, first, end), 0) * sum(slice(p, 0, first, end), 0));
      };
      return std::tuple(chosen, renormalize ? weights / unsqueeze(sum(weights, 1), 1) : weights,
                        (term(0, 5) + term(5, 7)) / 7);
    };
    check_close(found(own), found(composed), 1e-5);
  }
  const auto odd =
      reshape(from_vector<float, D>({1, 2, 2, 0, NAN, 0, -INFINITY, -INFINITY, 0}), {3, 3});
  const routing<D> routes = route(odd, 2);
  CHECK(to_vector(routes.chosen) == std::vector{1, 2, 1, 0, 2, 0});
  CHECK(std::isnan(to_vector(routes.weights)[2]));
}

TEST_CASE("the page's mixture of experts learns") {
  using D = cpu<0>;
  const auto stack = [](const shape& extents, std::uint64_t seed) {
    return trainable(random_normal<float, D>(extents, seed, 0, 0.1F));
  };
  const auto x = random_normal<float, D>({30, 16}, 1);
  const mixture_of_experts<float, D> layer{
      .router = make_linear<float, D>(16, 4, 1),
      .experts = {stack({4, 32, 16}, 2), stack({4, 32, 16}, 3), stack({4, 16, 32}, 4), {}, {}, {}},
      .active = 2,
      .renormalize = true};
  adamw optimizer(parameters(layer), {.learning_rate = 0.02});
  std::vector<float> losses;
  for (int step = 0; step < 20; ++step) {
    const auto [y, balance, routes] = layer(x);
    const auto loss = mean((y - x) * (y - x)) + 0.01F * balance;
    backward(loss);
    losses.push_back(to_scalar(loss));
    optimizer.step();
    optimizer.zero_grad();
  }
  CHECK(losses.back() < losses.front() / 4);
}

TEST_CASE("experts that do not fit are refused by name") {
  using D = cpu<0>;
  const auto layer = trained_experts<float, D>();
  const auto x = noise<float, D>({1, hidden_size}, 1), weights = ones<float, D>({1, 1});
  const auto chosen = zeros<std::int32_t, D>({1, 1});
  check_usage_error([&] { to_vector(layer(x, chosen + 5, weights)); },
                    {"experts", "index 5", "below 5"});
  check_usage_error([&] { layer(weights, chosen, weights); }, {"[1, 1]", "[tokens, 12]"});
  check_usage_error([&] { layer(x, chosen, x); }, {"weights", "[1, 12]"});
  check_usage_error([&] { route(x, 13); }, {"13 of 12"});
  check_usage_error([&] { balance_loss(route(x, 1), {1, 1}); }, {"add up to 2"});
  auto odd = layer;
  odd.gating.interleaved = true;
  check_usage_error([&] { odd(x, chosen, weights); }, {"interleaved", "`up`"});
  odd = layer;
  odd.down_bias = x;
  check_usage_error([&] { odd(x, chosen, weights); }, {"bias", "[5, 12]"});
  odd = layer;
  odd.down_adapter = layer.gate_up_adapter;
  check_usage_error([&] { odd(x, chosen, weights); }, {"adapter", "[5 * rank, 9]"});
  odd.down = layer.up;
  check_usage_error([&] { odd(x, chosen, weights); }, {"[experts, hidden, width]"});
  check_usage_error([&] { stack_weights<float, D>({x, quantize(x, quant_format::int8)}); },
                    {"matrix 1", "8 bits", "plain"});
}
