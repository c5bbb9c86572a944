// The causal convolution and the gated delta rule, against their definitions token by token.
#include <berth/nn/decoding.hpp>
#include <berth/nn/delta_rule.hpp>
#include <berth/nn/parameters.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/index.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/host.hpp>

#include <numeric>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

using std::int64_t;
using lengths = std::vector<int64_t>;
using numbers = std::vector<double>;

/// Values that every floating-point type holds, or nearly so.
template <class D, class T = float>
tensor<T, D> noise(const shape& extents, std::uint64_t seed) {
  return trainable(cast<T>(cast<bf16>(random_normal<float, D>(extents, seed))));
}

struct rule_case {
  lengths sequences;
  int64_t key_heads, heads, key_size, value_size;

  int64_t tokens() const { return std::accumulate(sequences.begin(), sequences.end(), int64_t{0}); }
};

/// The recurrence in double. The inputs are q, k, v, log_decay and beta.
numbers by_definition(const rule_case& c, const std::array<numbers, 5>& in) {
  numbers out(in[2].size());
  const auto unit = [&](const numbers& x, int64_t row) {
    numbers own(x.begin() + row * c.key_size, x.begin() + (row + 1) * c.key_size);
    const double norm = std::sqrt(std::inner_product(own.begin(), own.end(), own.begin(), 1e-6));
    for (double& value : own) value /= norm;
    return own;
  };
  const auto size = static_cast<std::size_t>(c.key_size);
  for (int64_t head = 0; head < c.heads; ++head) {
    for (int64_t token = 0; const int64_t length : c.sequences) {
      numbers state(size * static_cast<std::size_t>(c.value_size));
      for (const int64_t end = token + length; token < end; ++token) {
        const int64_t key_row = token * c.key_heads + head / (c.heads / c.key_heads);
        const numbers queries = unit(in[0], key_row), keys = unit(in[1], key_row);
        const double *q = queries.data(), *k = keys.data();
        const auto row = static_cast<std::size_t>(token * c.heads + head);
        const double decay = std::exp(in[3][row]);
        for (int64_t j = 0; j < c.value_size; ++j) {
          double *s = state.data() + j * c.key_size, recalled = 0, read = 0;
          const std::size_t at = row * state.size() / size + static_cast<std::size_t>(j);
          for (std::size_t i = 0; i < size; ++i) recalled += (s[i] *= decay) * k[i];
          const double written = in[4][row] * (in[2][at] - recalled);
          for (std::size_t i = 0; i < size; ++i) read += (s[i] += k[i] * written) * q[i];
          out[at] = read / std::sqrt(static_cast<double>(size));
        }
      }
    }
  }
  return out;
}

/// The first head forgets slowly. Any other forgets so fast that exp(-c) would overflow.
template <class D, class T>
struct rule_inputs {
  explicit rule_inputs(const rule_case& c)
      : q(noise<D, T>({c.tokens(), c.key_heads, c.key_size}, 1)),
        k(noise<D, T>(q.shape(), 2)),
        v(noise<D, T>({c.tokens(), c.heads, c.value_size}, 3)),
        log_decay(trainable(sigmoid(random_normal<float, D>({c.tokens(), c.heads}, 4)) *
                            (cast<float>(arange<int64_t, D>(c.heads)) * -4.0F - 0.02F))),
        beta(trainable(sigmoid(random_normal<float, D>(log_decay.shape(), 5)))) {}

  tensor<T, D> run(const lengths& sequences) const {
    return gated_delta_rule(q, k, v, log_decay, beta, sequences);
  }

  tensor<T, D> q, k, v;
  tensor<float, D> log_decay, beta;
};

double inner(const numbers& a, const numbers& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// Each gradient is checked along a random direction, against central differences in double.
template <class D, class T>
void check_rule(const rule_case& c, double tolerance) {
  INFO(to_string(dtype_of<T>), ", heads of ", c.key_size, " and ", c.value_size);
  const rule_inputs<D, T> x(c);
  const tensor<T, D> y = x.run(c.sequences), upstream = noise<D, T>(y.shape(), 6);
  const std::array in{values_of(x.q), values_of(x.k), values_of(x.v), values_of(x.log_decay),
                      values_of(x.beta)};
  const numbers want = by_definition(c, in), weights = values_of(upstream);
  CHECK(relative_error(values_of(y), want) < tolerance);
  backward(y, upstream);
  const std::array gradients{values_of(x.q.grad()), values_of(x.k.grad()), values_of(x.v.grad()),
                             values_of(x.log_decay.grad()), values_of(x.beta.grad())};
  for (std::size_t i = 0; i < in.size(); ++i) {
    constexpr double step = 1e-7;
    const numbers direction = values_of(random_normal<float, D>({in[i].size()}, 7 + i));
    auto moved = in;
    for (std::size_t j = 0; j < direction.size(); ++j) moved[i][j] += step * direction[j];
    const double slope = (inner(by_definition(c, moved), weights) - inner(want, weights)) / step;
    INFO("input ", i);
    CHECK(std::abs(inner(gradients[i], direction) - slope) <
          3 * tolerance * std::sqrt(inner(gradients[i], gradients[i])));
  }
}

/// Two key heads of 4, and four heads of 3: 28 channels, and 48 inputs.
template <class D>
gated_delta_mixer<float, D> small_mixer() {
  return {{noise<D>({28, 1, 4}, 1), true},
          trainable(random_normal<float, D>({4}, 2, -2, 1)),
          noise<D>({4}, 3),
          {noise<D>({3}, 4), 0.01F},
          2};
}

}  // namespace

DEVICE_TEST("the gated delta rule by chunks is its recurrence, with its gradients") {
  check_rule<D, float>({{1, 64, 0, 65, 3, 130}, 2, 4, 5, 7}, 2e-5);
  const rule_case wide{{131, 2}, 1, 2, 72, 80};
  check_rule<D, float>(wide, 2e-5);
  check_rule<D, bf16>(wide, 1.5e-2);
  check_rule<D, f16>({{70, 9}, 1, 1, 16, 8}, 2e-3);
  check_rule<D, bf16>({{70}, 1, 1, 6, 3}, 1.5e-2);
}

DEVICE_TEST("a causal convolution restarts at each sequence, and has its gradients") {
  const lengths sequences{2, 31, 0, 1, 37};
  const auto x = noise<D>({71, 11}, 1);
  for (const int64_t taps : {4, 2}) {
    const causal_convolution<float, D> layer{noise<D>({11, taps}, 2), taps == 4};
    const numbers in = values_of(x), weight = values_of(layer.weight);
    numbers want;
    for (int64_t first = 0; const int64_t length : sequences) {
      for (int64_t at = 11 * first; at < 11 * (first + length); ++at) {
        double sum = 0;
        for (int64_t back = 0; back < taps && at / 11 - back >= first; ++back)
          sum += in.begin()[at - 11 * back] * weight.begin()[(at % 11 + 1) * taps - 1 - back];
        want.push_back(layer.silu ? sum / (1 + std::exp(-sum)) : sum);
      }
      first += length;
    }
    CHECK(relative_error(values_of(layer(x, sequences)), want) < 1e-6);
    CHECK(gradient_error([&] { return layer(x, sequences); }, x, layer.weight) < 1e-3);
    const causal_convolution<bf16, D> narrow{cast<bf16>(slice(layer.weight, 0, 0, 8)), layer.silu};
    CHECK(relative_error(values_of(narrow(cast<bf16>(slice(x, 1, 0, 8)), sequences)),
                         values_of(slice(layer(x, sequences), 1, 0, 8))) < 4e-3);
  }
}

DEVICE_TEST("the gated delta mixer has the result and gradients of its layers one by one") {
  const auto mixer = small_mixer<D>();
  const auto x = noise<D>({75, 48}, 5);
  const sequence_context<D> context{{}, {}, {70, 5}};
  const parameter_list learned = parameters(std::pair(x, mixer));
  CHECK(learned.size() == 5);
  const auto in = split(x, 1, {28, 12, 4, 4});
  const auto qkv = split(mixer.convolution(in[0], context.lengths), 1, {8, 8, 12});
  const auto rule = gated_delta_rule(
      reshape(qkv[0], {75, 2, 4}), reshape(qkv[1], {75, 2, 4}), reshape(qkv[2], {75, 4, 3}),
      exp(mixer.a_log) * log(sigmoid(-(in[2] + mixer.dt_bias))), sigmoid(in[3]), context.lengths);
  std::vector<numbers> found;
  for (const auto& y : {reshape(mixer.norm(rule), {75, 12}) * silu(in[1]), mixer(x, context)}) {
    backward(y, random_normal<float, D>(y.shape(), 99));
    found.push_back(values_of(y));
    for (const parameter& each : learned) {
      found.push_back(doubles(each.gradient()));
      each.as<float, D>().zero_grad();
    }
  }
  for (std::size_t i = 0; i < 6; ++i) CHECK(relative_error(found[6 + i], found[i]) < 2e-5);
}

DEVICE_TEST("not even a NaN passes between the packed sequences of a gated delta mixer") {
  const auto mixer = small_mixer<D>();
  const auto x = noise<D>({67, 48}, 5), upstream = noise<D>({67, 12}, 6);
  const auto alone = mixer(x, {{}, {}, {67}});
  backward(alone, upstream);
  const numbers gradient = values_of(x.grad());
  x.zero_grad();
  const auto packed = mixer(pad(x, 0, 5, 2, NAN), {{}, {}, {5, 67, 2}});
  backward(packed, pad(upstream, 0, 5, 2, NAN));
  CHECK(values_of(slice(packed, 0, 5, 72)) == values_of(alone));
  CHECK(values_of(x.grad()) == gradient);
}

DEVICE_TEST("a gated delta mixer's recurrent state continues each sample of each prompt") {
  const auto mixer = small_mixer<D>();
  const std::array prompts{noise<D>({2, 48}, 5), noise<D>({66, 48}, 6)};
  const std::array steps{noise<D>({4, 48}, 7), noise<D>({2, 48}, 8)};
  const decoding scope;
  const generation_state<D> state({.prompts = {2, 66}, .samples = 2, .steps = 2});
  const auto next = [&](const tensor<float, D>& x, const lengths& sequences) {
    return mixer(x, {{}, {}, sequences, {}, state});
  };
  for (const auto& prompt : prompts)
    CHECK(values_of(next(prompt, {prompt.shape()[0]})) == values_of(mixer(prompt, {})));
  CHECK(state.bytes() == 4 * sizeof(float) * (3 * 28 + 4 * 4 * 3 + 1));
  const auto first = next(steps[0], {1, 1, 1, 1});
  state.keep({1, 3});
  const auto moved = transfer<Other>(state);
  const auto second = next(steps[1], {1, 1});
  for (int64_t i = 0; i < 2; ++i) {
    const auto both = [i](const tensor<float, D>& of_four, const tensor<float, D>& of_two) {
      return concatenate(slice(of_four, 0, 2 * i + 1, 2 * i + 2), slice(of_two, 0, i, i + 1));
    };
    const auto whole = mixer(concatenate(prompts.begin()[i], both(steps[0], steps[1])), {});
    CHECK(relative_error(values_of(both(first, second)),
                         values_of(slice(whole, 0, -2, whole.shape()[0]))) < 1e-5);
  }
  CHECK(values_of(transfer<Other>(mixer)(transfer<Other>(steps[1]), {{}, {}, {1, 1}, {}, moved})) ==
        values_of(second));
}

TEST_CASE("recurrent layers name what does not fit" * doctest::test_suite("cpu")) {
  using D = cpu<0>;
  const rule_inputs<D, float> x({{6}, 2, 4, 3, 3});
  check_usage_error([&] { x.run({4, 1}); }, {"gated_delta_rule", "add up to 5"});
  check_usage_error([&] { x.run({7, -1}); }, {"lengths is 7"});
  check_usage_error([&] { gated_delta_rule(x.v, x.k, x.v, x.beta, x.beta); }, {"[6, 4, 3]"});
  check_usage_error([&] { rule_inputs<D, float>({{6}, 2, 3, 3, 3}).run({}); }, {"no multiple"});
  check_usage_error([&] { rule_inputs<D, float>({{6}, 1, 1, 129, 3}).run({}); }, {"at most 128"});
  check_usage_error([&] { causal_convolution<float, D>{noise<D>({4, 5}, 1)}(x.beta); }, {"4 taps"});
  check_usage_error([&] { small_mixer<D>()(x.beta, {}); }, {"not [tokens, 48]"});
  CHECK(rule_inputs<D, float>({{}, 2, 4, 3, 3}).run({}).shape() == shape{0, 4, 3});
}
