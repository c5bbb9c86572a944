// Distributed tensors behave as the whole tensor does: writing, dropout, splitting and printing.
#include <berth/berth.hpp>

#include <iomanip>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;
using numbers = std::vector<double>;

namespace {

template <class A, class B>
void check_copies(const replicated<float, A, B>& x, const numbers& want) {
  CHECK(values_of(join_on<B>(x)) == want);
  CHECK(values_of(join_on<A>(x)) == want);
}

template <class X>
std::string shown(const X& x) {
  std::ostringstream out;
  out << std::setprecision(3) << x;
  return out.str();
}

}  // namespace

DEVICE_TEST("the copies of a replicated tensor and of its views follow every write") {
  auto w = trainable(replicate<D, Other>(ones<float, D>({2})));
  const auto frozen = detach(w);
  const auto last = on_each([](const auto& own) { return slice(own, 0, 1, 2); }, frozen);
  const auto captured =
      on_each([&]<class On>(const tensor<float, On>&) { return join_on<On>(w); }, w + 1);
  sgd optimizer(parameters(w), {.learning_rate = 0.25});
  backward(sum(join_on<Other>(w * frozen)));
  optimizer.step();
  check_copies(last, {0.75});
  check_copies(frozen, {0.75, 0.75});

  transfer(from_vector<float, Other>({3, 4}), w);
  check_copies(frozen, {3, 4});
  {
    const no_grad off;
    w *= 2;
  }
  optimizer.step();
  check_copies(w, {5.75, 7.75});
  check_copies(captured, {1, 1});

  const auto buffer = replicate<D, Other>(zeros<float, D>({2}));
  transfer(ones<float, D>({2}), join_on<D>(buffer));
  check_copies(buffer, {1, 1});
  transfer(frozen, buffer);
  check_usage_error([&] { transfer(ones<float, D>({2}), join_on<Other>(buffer)); },
                    {"transfer(x, replicated)"});
  check_usage_error([&] { join_on<Other>(last).mutable_data(); }, {"replicated"});
  check_copies(buffer, {5.75, 7.75});
  check_usage_error([&] { on_each([](const auto& own) { return trainable(own); }, buffer); },
                    {"trainable on the replicated"});

  const auto alone = join_on<Other>(buffer + 1);
  transfer(ones<float, D>({2}), alone);
  CHECK(values_of(alone) == numbers{1, 1});
}

DEVICE_TEST("a sharded tensor is detached and written as a whole") {
  auto w = trainable(shard<D, Other>(zeros<float, D>({2, 3}), 1, {1, 2}));
  sgd optimizer(parameters(w), {.learning_rate = 1});
  const auto frozen = detach(w);
  CHECK_FALSE(part_on<Other>(frozen).requires_grad());
  CHECK_FALSE(sum_on<D>(detach(as_partial(w))).requires_grad());
  const auto x = reshape(arange<float, D>(6), {2, 3});
  transfer(x, w);
  CHECK(values_of(join_on<D>(frozen)) == values_of(x));
  {
    const no_grad off;
    w *= 3;
  }
  transfer(shard<D, Other>(x, 0), w.grad());
  optimizer.step();
  CHECK(values_of(join_on<D>(w)) == values_of(2 * x));
  check_usage_error([&] { transfer(transpose(x), w); }, {"[3, 2]", "[2, 3]"});
}

DEVICE_TEST("dropout gives a distributed tensor the mask of the whole") {
  const auto x = trainable(random_normal<float, D>({3, 5, 21}, 1));
  const auto upstream = random_normal<float, D>(x.shape(), 2);
  const auto outcome = [&](const tensor<float, D>& y) {
    x.zero_grad();
    backward(y, upstream);
    return std::pair(values_of(y), values_of(x.grad()));
  };
  const auto want = outcome(dropout(x, 0.5F, 7));
  for (const int axis : {0, 1, 2}) {
    CHECK(outcome(join_on<D>(dropout(shard<D, Other>(x, axis), 0.5F, 7))) == want);
    CHECK(outcome(join_on<D>(dropout(shard<D, Other>(x, axis, {0, x.shape()[axis]}), 0.5F, 7))) ==
          want);
  }
  CHECK(outcome(transfer<D>(join_on<Other>(dropout(replicate<D, Other>(x), 0.5F, 7)))) == want);
  CHECK(outcome(sum_on<D>(dropout(as_partial(shard<D, Other>(x, 0)), 0.5F, 7))) == want);
  check_usage_error(
      [&] {
        on_each([](const auto& own) { return dropout(own, 0.5F, 7); }, shard<D, Other>(x, 2));
      },
      {"same mask", "on the sharded tensor"});
  const auto adapted = []<class On>(const tensor<float, On>& own) {
    const lora<On> adapter{ones<float, On>({2, 4}), ones<float, On>({3, 2}), 1, 0.5F};
    return linear<float, On>{ones<float, On>({3, 4}), {}, adapter}(own,
                                                                   zeros<std::int64_t, On>({5}));
  };
  check_usage_error([&] { sum_of_each(adapted, shard<D, Other>(ones<float, D>({5, 8}), 1)); },
                    {"adapter's dropout", "same mask"});
}

TEST_CASE("on_each refuses a result that only has the shape of a part") {
  using A = cpu<0>;
  using B = cpu<1>;
  const auto whole = random_normal<float, A>({4, 8}, 1);
  const auto x = shard<A, B>(whole, 1);
  const auto refused = [&](const auto& f, const char* way_out) {
    check_usage_error([&] { on_each(f, x, x); }, {way_out});
  };
  refused([](const auto& a, const auto& b) { return matmul_transposed(a, b); }, "sum_of_each");
  refused([](const auto& a, const auto& b) { return 1 + matmul(relu(a), transpose(2 * b)); },
          "sum_of_each");
  refused([]<class On>(const tensor<float, On>& a,
                       const tensor<float, On>& b) { return linear<float, On>{b, {}, {}}(a); },
          "sum_of_each");
  refused([](const auto& a, const auto& b) { return sum(a * b, -1); }, "sum_of_each");
  refused([](const auto& a, const auto& /*b*/) { return transpose(a); }, "on_each(axis");

  // Each device has one head, whose scores contract its own columns.
  const auto head = [](const auto& a) { return matmul(matmul_transposed(a, a), a); };
  CHECK(values_of(slice(join_on<A>(on_each(head, x)), 1, 4, 8)) ==
        values_of(head(clone(slice(whole, 1, 4, 8)))));
}

DEVICE_TEST("a fused gate and up gives the whole layer's result, split before or after its GEMM") {
  const auto fused = trainable(random_normal<float, D>({10, 4}, 1));
  const auto x = random_normal<float, D>({3, 4}, 2);
  const auto gated = [](const auto& gate, const auto& up) { return swiglu(gate, up); };
  const auto outcome = [&](const tensor<float, D>& y) {
    fused.zero_grad();
    backward(y, random_normal<float, D>(y.shape(), 3));
    numbers all = values_of(y);
    for (const double each : values_of(fused.grad())) all.push_back(each);
    return all;
  };
  const auto through = [&](const sharded<float, D, Other>& matrix) {
    return column_parallel_linear<float, D, Other>{matrix, {}}(replicate<D, Other>(x));
  };
  const auto plain = split(matmul_transposed(x, fused), -1, 2);
  const numbers want = outcome(gated(plain[0], plain[1]));

  const auto outputs = split(through(shard<D, Other>(fused, 0)), -1, 2);
  CHECK(outputs[1].sizes() == std::vector<std::int64_t>{3, 2});
  CHECK(relative_error(outcome(join_on<D>(on_each(gated, outputs[0], outputs[1]))), want) < 1e-6);
  const auto matrices = split(shard<D, Other>(fused, 0), 0, {5, 5});
  CHECK(relative_error(
            outcome(join_on<D>(on_each(gated, through(matrices[0]), through(matrices[1])))), want) <
        1e-6);
  CHECK(values_of(join_on<D>(split(shard<D, Other>(fused, 1), 0, {3, 7})[1])) ==
        values_of(slice(fused, 0, 3, 10)));
}

TEST_CASE("a distributed tensor prints as the whole does, with the stream's precision") {
  using A = cpu<0>;
  using B = cpu<1>;
  const auto x = reshape(arange<float, A>(90), {9, 10}) / 7;
  const std::string elements = shown(x).substr(shown(x).find('\n'));
  const std::string on = " on " + device_name<A>() + ", " + device_name<B>();
  CHECK(elements.starts_with("\n[[0, 0.143, 0.286, ..., 1, 1.14, 1.29],"));
  CHECK(shown(shard<A, B>(x, 0, {2, 7})) == "f32 [9, 10] sharded along axis 0" + on + elements);
  CHECK(shown(sharded_weight<float, A, B>(shard<A, B>(x, 1))) ==
        "f32 [9, 10] sharded along axis 1" + on + elements);
  CHECK(shown(replicate<A, B>(x)) == "f32 [9, 10] replicated" + on + elements);
  CHECK(shown(as_partial(shard<A, B>(x, 0))) == "f32 [9, 10] partial" + on + elements);
  CHECK(shown(sharded<float, A, B>{}) == "tensor without a value");
  CHECK(shown(x.shape()) == "[9, 10]");
}
