#include <berth/nn/parameters.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/compare.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/parallel/pipeline.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include "support/test.hpp"

using namespace berth;
using testing::doubles;
using testing::relative_error;

namespace {

template <class D>
using floats = tensor<float, D>;
using near = floats<cpu<0>>;
using far = floats<cpu<1>>;

template <class D>
struct state {
  floats<D> hidden, skip, auxiliary;
  tensor<bool, D> mask;
  float scale;
};

template <class D>
struct half_listed {
  BOOST_HANA_DEFINE_STRUCT(half_listed, (floats<D>, x));
  float scale = 1;
};

struct fixed_batch {
  near x;
  far target;
};

struct fixed_state {
  far x, mask;
};

std::vector<near> one_ten_hundred() {
  return {full<float, cpu<0>>({1}, 1), full<float, cpu<0>>({1}, 10), full<float, cpu<0>>({1}, 100)};
}

}  // namespace

DEVICE_TEST("gradients flow through each tensor of the struct that a stage returns") {
  const auto u = trainable(random_normal<float, D>({6}, 1));
  const auto v = trainable(random_normal<float, Other>({6}, 2));
  const auto first = [&](const floats<D>& x) {
    const auto hidden = tanh(x * u);
    return transfer<Other>(state<D>{hidden, hidden * u, sum(u * u * x), x > 0, 3});
  };
  const auto second = [&](const state<Other>& in) {
    const auto hidden = in.hidden * v;
    return transfer<D>(
        state<Other>{hidden, in.skip, in.auxiliary + sum(hidden), in.mask, in.scale});
  };
  const auto third = [&](const state<D>& in) {
    return sum(where(in.mask, in.hidden * u, in.skip)) * in.scale + in.auxiliary;
  };
  std::vector<floats<D>> batches;
  for (std::uint64_t seed = 3; seed < 8; ++seed)
    batches.push_back(random_normal<float, D>({6}, seed));

  double total = 0;
  for (const auto& x : batches) {
    const auto loss = third(second(first(x)));
    backward(loss);
    total += to_scalar(loss);
  }
  const auto want_u = doubles(to_vector(u.grad()));
  const auto want_v = doubles(to_vector(v.grad()));
  u.zero_grad();
  v.zero_grad();

  const auto start = pipeline<floats<D>>{}.then(first).then(second);
  trace passes;
  const auto loss = start.then(third).train(batches, {.trace = &passes});
  CHECK(relative_error({to_scalar(loss)}, {total}) < 1e-6);
  CHECK(relative_error(doubles(to_vector(u.grad())), want_u) < 1e-6);
  CHECK(relative_error(doubles(to_vector(v.grad())), want_v) < 1e-6);
  const std::vector<state<D>> states = start.forward(batches);
  for (std::size_t m = 0; m < batches.size(); ++m)
    CHECK(to_vector(states[m].mask) == to_vector(batches[m] > 0));
}

TEST_CASE("a transfer that its own stage uses too gets both gradients") {
  const auto w = trainable(ones<float, cpu<0>>({1}));
  const auto model = pipeline<near>{}
                         .then([&](const near& x) {
                           const far sent = transfer<cpu<1>>(x * w);
                           return std::pair(sent, sent * 2);
                         })
                         .then([](const std::pair<far, far>& in) { return in.first + in.second; });
  model.train(one_ten_hundred());
  CHECK(to_scalar(w.grad()) == 333);
}

TEST_CASE("a batch with fixed devices is pipelined like any other") {
  const auto w = trainable(ones<float, cpu<0>>({1}));
  std::string order;
  const auto model = pipeline<fixed_batch>{}
                         .then([&](const fixed_batch& batch) {
                           order += 'A';
                           return fixed_state{transfer<cpu<1>>(batch.x * w), batch.target};
                         })
                         .then([&](const fixed_state& in, const fixed_batch& batch) {
                           order += 'B';
                           return in.x * in.mask * batch.target;
                         });
  const fixed_batch batch{ones<float, cpu<0>>({1}), full<float, cpu<1>>({1}, 3)};
  trace passes;
  CHECK(to_scalar(model.train({batch, batch, batch, batch}, {.trace = &passes})) == 36);
  CHECK(order == "AABBABAB");
  CHECK(passes.busy_shares().size() == 2);
  CHECK(to_scalar(w.grad()) == 36);
}

TEST_CASE("a later stage gets the batch's members outside the Hana macro") {
  const auto model =
      pipeline<half_listed<cpu<0>>>{}
          .then([](const half_listed<cpu<0>>& batch) { return transfer<cpu<1>>(batch.x); })
          .then([](const far& x, const half_listed<cpu<1>>& batch) { return x * batch.scale; });
  CHECK(to_scalar(model.forward({{ones<float, cpu<0>>({1}), 12}})[0]) == 12);
}

TEST_CASE("a stage that would read another micro-batch's tensor from a shared variable throws") {
  const auto w = trainable(ones<float, cpu<0>>({1}));
  far mask;
  const auto model = pipeline<near>{}
                         .then([&](const near& x) {
                           mask = transfer<cpu<1>>(x);
                           return transfer<cpu<1>>(w * 1);
                         })
                         .then([&](const far& x) { return x * mask; });
  const std::vector<std::string> words{"micro-batch 1", "micro-batch 0", "return a struct"};
  testing::check_usage_error([&] { model.train(one_ten_hundred()); }, words);
  testing::check_usage_error([&] { model.forward(one_ten_hundred()); }, words);
  CHECK(to_scalar(mask) == 10);
}

TEST_CASE("a weight that is copied once for the step gets every micro-batch's gradient") {
  const auto w = trainable(ones<float, cpu<0>>({1}));
  const far head = transfer<cpu<1>>(w * 1);
  const auto model = pipeline<near>{}
                         .then([&](const near& x) { return transfer<cpu<1>>(x * w); })
                         .then([&](const far& x) { return x * head; });
  float when_final = 0;
  const auto loss = model.train(one_ten_hundred(), {.around_final_backward = [&](const auto& pass) {
                                  pass();
                                  when_final = to_scalar(w.grad());
                                }});
  CHECK(to_scalar(loss) == 111);
  CHECK(when_final == 222);
}
