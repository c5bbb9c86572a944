// Mixers of a user's own, written with the public API alone.
#include <berth/nn/decoding.hpp>
#include <berth/nn/experts.hpp>
#include <berth/nn/parameters.hpp>
#include <berth/nn/recompute.hpp>
#include <berth/nn/rope.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/cumsum.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/index.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/tensor/host.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

using lengths = std::vector<std::int64_t>;

template <class D>
tensor<float, D> noise(const shape& extents, std::uint64_t seed) {
  return trainable(random_normal<float, D>(extents, seed, 0, 0.5F));
}

template <class D>
linear<float, D> adapted(std::int64_t in, std::int64_t out, std::uint64_t seed, float dropout = 0) {
  return {
      noise<D>({out, in}, seed),
      {},
      lora<D>{noise<D>({3, in}, seed + 100), noise<D>({out, 3}, seed + 200), 0.5F, dropout, seed}};
}

/// A linear recurrence's state: the sum of each sequence's tokens so far.
template <class D>
class running_sums {
 public:
  explicit running_sums(const cache_plan& plan) : samples_(plan.samples) {}

  static tensor<float, D> over(const tensor<float, D>& x, const lengths& sequences) {
    std::vector<tensor<float, D>> parts;
    for (std::int64_t first = 0; const std::int64_t length : sequences) {
      parts.push_back(cumsum(slice(x, 0, first, first + length), 0));
      first += length;
    }
    return concatenate(parts, 0);
  }

  tensor<float, D> prefill(std::int64_t first_prompt, const lengths& prompts,
                           const tensor<float, D>& x) {
    CHECK(first_prompt * samples_ == (sums_.has_value() ? sums_.shape()[0] : 0));
    tensor<float, D> y = over(x, prompts);
    for (std::int64_t end = 0; const std::int64_t length : prompts) {
      end += length;
      const auto last = slice(y, 0, end - 1, end) + zeros<float, D>({samples_, 1});
      sums_ = sums_.has_value() ? concatenate(sums_, last) : last;
    }
    return y;
  }

  tensor<float, D> step(const tensor<float, D>& x) { return sums_ = sums_ + x; }

  void keep(const lengths& rows) {
    sums_ = index_select(sums_, 0, from_vector<std::int64_t, D>(rows));
  }

  std::size_t bytes() const {
    return sums_.has_value() ? 4 * static_cast<std::size_t>(sums_.size()) : 0;
  }

 private:
  std::int64_t samples_;
  tensor<float, D> sums_;
};

/// Gated linear attention with heads of one element, from four input layers.
template <class D>
struct linear_attention {
  tensor<float, D> gain;

  tensor<float, D> operator()(const tensor<float, D>& qkvz,
                              const sequence_context<D>& context) const {
    const auto part = [&](std::int64_t i) { return slice(qkvz, 1, 4 * i, 4 * i + 4); };
    const auto kv = part(1) * part(2);
    const auto sums = context.cache.has_value()
                          ? context.cache.template advance<running_sums<D>>(context.lengths, kv)
                          : running_sums<D>::over(kv, context.lengths);
    return gain * part(0) * sums * sigmoid(part(3));
  }
};

template <class D>
residual_sublayer<float, D, linear_attention<D>> recurrent_layer(float dropout = 0) {
  return {.norm = {noise<D>({6}, 1)},
          .inputs = {adapted<D>(6, 4, 2, dropout), adapted<D>(6, 4, 3, dropout),
                     adapted<D>(6, 4, 4, dropout), adapted<D>(6, 4, 5, dropout)},
          .mixer = {noise<D>({4}, 6)},
          .output = adapted<D>(4, 6, 7, dropout)};
}

/// The result, and then each parameter's gradient, which is taken away.
template <class D>
std::vector<double> results_of(const tensor<float, D>& y, const parameter_list& learned) {
  backward(y, random_normal<float, D>(y.shape(), 99));
  std::vector<double> all = values_of(y);
  for (const parameter& each : learned) {
    for (const float value : each.gradient()) all.push_back(value);
    each.as<float, D>().zero_grad();
  }
  return all;
}

}  // namespace

DEVICE_TEST("a user's mixer in a sublayer has the result and gradients of its layers one by one") {
  const auto x = noise<D>({7, 6}, 8);
  for (const float dropout : {0.0F, 0.25F}) {
    const auto layer = recurrent_layer<D>(dropout);
    const sequence_context<D> context{{}, arange<std::int64_t, D>(7), {4, 3}};
    const parameter_list learned = parameters(std::pair(x, layer));
    CHECK(learned.size() == 18);
    std::vector<tensor<float, D>> parts;
    parts.reserve(layer.inputs.size());
    for (const auto& each : layer.inputs)
      parts.push_back(each(layer.norm(x), context.dropout_keys));
    const auto mixed = layer.mixer(concatenate(parts, 1), context);
    const auto want = results_of(x + layer.output(mixed, context.dropout_keys), learned);
    CHECK(relative_error(results_of(layer(x, context), learned), want) < 3e-6);
    const auto again = recompute([&](const tensor<float, D>& in) { return layer(in, context); }, x);
    CHECK(relative_error(results_of(again, learned), want) < 3e-6);
  }
}

DEVICE_TEST("a recurrent state continues its prompts, beside a KV cache in the same block") {
  const auto layer = recurrent_layer<D>();
  const auto block = [&](const tensor<float, D>& x, const sequence_context<D>& context) {
    const auto y = reshape(layer(x, context), {-1, 1, 6});
    return values_of(
        cached_attention(y, y, y, context.cache.part(0), {.lengths = context.lengths}));
  };
  const decoding scope;
  const auto x = noise<D>({9, 6}, 8);  // sequences of 5 and 4 tokens
  const std::vector<double> whole = block(x, {{}, {}, {5, 4}});
  const generation_state<D> state({.prompts = {3, 2}, .samples = 2, .steps = 2});
  const auto check = [&](const lengths& tokens, const lengths& sequences) {
    std::vector<double> want;
    for (const std::int64_t t : tokens)
      want.insert(want.end(), whole.begin() + 6 * t, whole.begin() + 6 * t + 6);
    const auto rows = index_select(x, 0, from_vector<std::int64_t, D>(tokens));
    CHECK(relative_error(block(rows, {{}, {}, sequences, {}, state}), want) < 3e-6);
  };
  check({0, 1, 2}, {3});
  check({5, 6}, {2});
  check({3, 3, 7, 7}, {1, 1, 1, 1});
  CHECK(state.bytes() == state.part(0).bytes() + sizeof(float) * 4 * 4);
  state.keep({1, 2});
  check({4, 8}, {1, 1});
  check_usage_error([&] { block(slice(x, 0, 0, 2), {{}, {}, {1, 1}, {}, state}); }, {"full"});
  check_usage_error([&] { transfer<Other>(state); }, {"your own kind"});
}

TEST_CASE("a sublayer refuses a mixer's wrong shape, and a state refuses a second kind") {
  using on = cpu<0>;
  using floats = tensor<float, on>;
  const auto x = noise<on>({3, 6}, 1);
  const auto sliced_to = [&](std::int64_t rows, std::int64_t columns) {
    const auto cut = [=](const floats& y, const sequence_context<on>& /*context*/) {
      return slice(slice(y, 0, 0, rows), 1, 0, columns);
    };
    residual_sublayer<float, on, decltype(cut)>{{noise<on>({6}, 2)}, {}, cut}(
        x, sequence_context<on>{});
  };
  check_usage_error([&] { sliced_to(2, 6); }, {"mixer's result", "[2, 6]"});
  check_usage_error([&] { sliced_to(3, 5); }, {"5 columns", "[3, 6]"});

  const decoding scope;
  const generation_state<on> state({{3}, 1, 1});
  state.advance<running_sums<on>>({3}, x);
  const auto token = zeros<float, on>({1, 1, 8});
  check_usage_error([&] { cached_attention(token, token, token, state); },
                    {"another kind", "part(i)"});
}

TEST_CASE("mixers share keys and values, have sinks, and gate attention") {
  using on = cpu<0>;
  using floats = tensor<float, on>;
  struct shared_context : sequence_context<on> {
    floats sinks;
  };
  const attention_mixer<float, on> attention{.head_size = 4, .rotary_size = 0, .heads = 1};
  const auto gated = [&](const floats& qkvz, const shared_context& context, floats& kv) {
    kv = slice(qkvz, 1, 4, 12);
    return attention(slice(qkvz, 1, 0, 12), context) * sigmoid(slice(qkvz, 1, 12, 16));
  };
  const auto sharing = [](const floats& q, const shared_context& context, const floats& kv) {
    const auto head = [](const floats& y, std::int64_t i) {
      return reshape(slice(y, 1, 4 * i, 4 * i + 4), {-1, 1, 4});
    };
    const auto [out, lse] = cached_attention_with_lse(head(q, 0), head(kv, 0), head(kv, 1),
                                                      context.cache, {.lengths = context.lengths});
    return reshape(out, {-1, 4}) * sigmoid(lse - context.sinks);
  };
  const residual_sublayer<float, on, decltype(gated)> first{
      {noise<on>({6}, 1)}, {adapted<on>(6, 16, 2)}, gated, adapted<on>(4, 6, 3)};
  const residual_sublayer<float, on, decltype(sharing)> second{
      {noise<on>({6}, 4)}, {adapted<on>(6, 4, 5)}, sharing, adapted<on>(4, 6, 6)};
  const shared_context context{{{}, {}, {3, 2}}, noise<on>({1}, 7)};
  const auto x = noise<on>({5, 6}, 8);
  const auto both = [&] {
    floats kv;
    const floats y = first(x, context, kv);
    return second(y, context, kv);
  };
  CHECK(gradient_error(both, x, context.sinks, first.inputs[0].adapter->b) < 1e-3);
}

DEVICE_TEST("experts are a mixer, alone or beside a shared expert") {
  using floats = tensor<float, D>;
  const experts_mixer<float, D> routed{
      {{noise<D>({3, 8}, 1), {}, {}},
       {noise<D>({3, 8, 8}, 2), noise<D>({3, 8, 8}, 3), noise<D>({3, 8, 8}, 4), {}, {}, {}},
       2,
       true}};
  const auto shared = adapted<D>(8, 8, 5);
  const rms_norm<float, D> norm{noise<D>({8}, 6)};
  const auto x = noise<D>({5, 8}, 7);
  const sequence_context<D> context{{}, {}, {5}};
  const parameter_list learned = parameters(std::tuple(x, routed, shared, norm));
  const auto check = [&](const floats& got, const floats& want) {
    CHECK(relative_error(results_of(got, learned), results_of(want, learned)) < 3e-6);
  };
  for (const float multiplier : {1.0F, 0.25F}) {
    const residual_sublayer<float, D, experts_mixer<float, D>> layer{
        .norm = norm, .mixer = routed, .multiplier = multiplier};
    check(layer(x, context), x + multiplier * routed.mixture(norm(x)).output);
  }
  const auto both = [&](const floats& y, const sequence_context<D>& own) {
    return routed(y, own) + shared(y);
  };
  check(residual_sublayer<float, D, decltype(both)>{norm, {}, both}(x, context),
        x + routed.mixture(norm(x)).output + shared(norm(x)));
}

TEST_CASE("a layer can ask about its pass, which a recomputed part gets again") {
  using floats = tensor<float, cpu<0>>;
  std::vector<pass_info> seen;
  const auto part = [&](const floats& x) {
    seen.push_back(this_pass());
    return x * 2;
  };
  const auto x = noise<cpu<0>>({2}, 1);
  const floats y = [&] {
    const without_adapters base;
    return recompute(part, x);
  }();
  backward(sum(y));
  const decoding scope;
  part(x);
  REQUIRE(seen.size() == 3);
  for (std::size_t i = 0; i < 3; ++i) {
    const bool last = i == 2;
    CHECK((seen[i].trains == !last && seen[i].decodes == last && seen[i].adapters == last));
  }
}
