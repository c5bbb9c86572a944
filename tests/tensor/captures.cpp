// Tensors that the functions of custom_op, recompute and enqueue use.
#include <berth/berth.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

template <class D>
tensor<float, D> trained(float value) {
  return trainable(full<float, D>({1}, value));
}

}  // namespace

DEVICE_TEST("a custom op that captures a trained tensor is refused") {
  using X = const tensor<float, D>&;
  const auto w = trained<D>(2);
  const auto far = trained<Other>(2);
  const auto computed = w * 2;
  const auto x = trained<D>(3);
  const auto pass = [](X g, X) { return g; };
  const std::vector<std::function<tensor<float, D>(X)>> forwards{
      [&](X v) { return v * w; },
      [&](X v) { return v * computed; },
      [&](X v) { return v * transfer<D>(far); },
      [&](X) { return tensor<float, D>(w); },
      [&](X) { return cross_entropy(w, zeros<int, D>({})); },
      [&](X v) { return w.data() != nullptr ? v : v * 2; }};
  for (const auto& forward : forwards) {
    check_usage_error([&] { custom_op(forward, pass, x); }, {"custom_op", "captures", "detach"});
    check_usage_error([&] { custom_op(forward, pass, detach(x)); }, {"captures"});
    const no_grad off;
    CHECK(custom_op(forward, pass, x).has_value());
  }
  backward(custom_op([&](X v) { return v * detach(w); }, [&](X g, X) { return g * w; }, x));
  backward(custom_op([&](X v) { return v * x; }, [&](X g, X) { return g * x * 2; }, x));
  CHECK(to_scalar(x.grad()) == 2 + 6);
}

DEVICE_TEST("a custom op's backward does not read a captured tensor that has changed") {
  using X = const tensor<float, D>&;
  const auto factor = full<float, D>({1}, 2);
  const auto x = trained<D>(3);
  const auto forward = [&](X v) { return v * factor; };
  const auto reading = custom_op(forward, [&](X g, X) { return g * factor; }, x);
  const auto not_reading = custom_op(forward, [](X g, X) { return g * 2; }, x);
  transfer(full<float, D>({1}, 5), factor);
  check_usage_error([&] { backward(reading); }, {"custom_op", "overwritten"});
  backward(not_reading);
  CHECK(to_scalar(x.grad()) == 2);
}

DEVICE_TEST("a computed tensor that recomputed parts capture gets its whole gradient") {
  const auto w = trained<D>(1);
  const auto x = trained<D>(1);
  for (const bool nested : {false, true}) {
    const auto memory = w * 2;
    const auto block = [&](const tensor<float, D>& v) { return v * memory; };
    const auto both = [&](const tensor<float, D>& v) {
      return recompute(block, recompute(block, v));
    };
    backward(sum((nested ? recompute(both, x) : both(x)) + memory * 2));
    CHECK(to_scalar(w.grad()) == 12);
    CHECK(to_scalar(x.grad()) == 4);
    w.zero_grad();
    x.zero_grad();
  }
  const auto y = x * 3;
  backward(recompute([&](const tensor<float, D>& v) { return v * y; }, y) +
           recompute([&](const tensor<float, D>&) { return tensor<float, D>(y); }, w));
  CHECK(to_scalar(x.grad()) == 18 + 3);
  const auto by_leaf = recompute([&](const tensor<float, D>& v) { return v * w; }, x);
  check_usage_error([&] { backward(by_leaf, until(w)); }, {"boundary", "captures"});
}

DEVICE_TEST("a tensor that changes before a recomputed backward pass is an error") {
  const auto x = trainable(ones<float, D>({1, 1}));
  auto layer = make_linear<float, D>(1, 1, 1);
  const auto frozen = ones<float, D>({1});
  const auto part = [&](const tensor<float, D>& v) { return layer(v) * frozen; };
  adamw optimizer(parameters(layer));
  backward(recompute(part, x));

  auto loss = recompute(part, x);
  optimizer.step();
  check_usage_error([&] { backward(loss); }, {"overwritten", "recomputed"});
  loss = recompute(part, x);
  transfer(zeros<float, D>({1}), frozen);
  check_usage_error([&] { backward(loss); }, {"overwritten", "[1]"});
  loss = recompute(part, x);
  layer = make_linear<float, D>(1, 1, 2);
  check_usage_error([&] { backward(loss); }, {"no longer uses a trained tensor"});
}

TEST_CASE("a long chain of closures is freed without recursion") {
  using X = const tensor<float, cpu<0>>&;
  for (const bool custom : {true, false}) {
    std::vector<std::uintptr_t> depths;
    const auto note_depth = [&](void*) {
      depths.push_back(reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)));
    };
    auto x = trained<cpu<0>>(1);
    for (int link = 0; link < 2000; ++link) {
      const std::shared_ptr<void> probe(nullptr, note_depth);
      x = custom ? custom_op([](X v) { return v; }, [x, probe](X g, X) { return g * x; }, x)
                 : recompute([x, probe](X v) { return v; }, x);
    }
    x = {};
    REQUIRE(depths.size() == 2000);
    const auto [deepest, highest] = std::minmax_element(depths.begin(), depths.end());
    CHECK(*highest - *deepest < 16'000);
  }
}

TEST_CASE("enqueue hands its work the tensors' pointers, in order with berth's own") {
  const auto x = transfer<cpu<1>>(ones<float, cpu<0>>({2}));
  const auto y = empty<float, cpu<1>>(x.shape());
  const auto twice = [n = x.size()](const float* in, float* out) {
    for (std::int64_t i = 0; i < n; ++i) out[i] = 2 * in[i];
  };
  enqueue<cpu<1>>(twice, x, writes(y));  // enqueue<cpu<0>> would not compile
  CHECK(to_vector(y) == std::vector<float>{2, 2});

  const auto loss = sum(trainable(x) * y);
  enqueue<cpu<1>>(twice, x, writes(y));
  check_usage_error([&] { backward(loss); }, {"overwritten"});
  const auto strided = expand(ones<float, cpu<1>>({1}), {2});
  check_usage_error([&] { enqueue<cpu<1>>(twice, strided, writes(y)); }, {"contiguous"});
  check_usage_error([&] { enqueue<cpu<1>>(twice, x, writes(strided)); }, {"contiguous"});
}

DEVICE_TEST("the margins that adapters write beside a frozen weight do not count as a change") {
  const decoder<llama_family, float, D> model(checkpoint(fixtures() / "models/llama-bf16"),
                                              {.lora = lora_options{}, .recompute = true});
  const std::vector<std::int32_t> ids{5, 1, 4};
  const auto batch = pack_rows<D>(std::vector<token_row>{{ids, ids}});
  const auto x = trainable(random_normal<float, D>({3, model.config().hidden}, 1));
  const auto blocks = boost::hana::at_c<0>(model.stages());
  const auto plain = [&] {
    const without_adapters off;
    return sum(blocks(x, batch));
  };
  backward(plain() * 2);
  const auto want = values_of(x.grad());
  x.zero_grad();
  const auto first = plain();
  backward(first + sum(blocks(x, batch)));  // a new adapter changes nothing
  CHECK(relative_error(values_of(x.grad()), want) < 1e-5);
}
