#include <berth/nn/linear.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/tensor/host.hpp>

#include <deque>
#include <list>
#include <map>
#include <unordered_map>

#include "host_classes.hpp"
#include "support/test.hpp"

using namespace berth;

namespace {

using near = tensor<float, cpu<0>>;
using far = tensor<float, cpu<1>>;

near number(float value) { return full<float, cpu<0>>({}, value); }

/// Takes only what has arrived.
float value_of(const far& x) { return to_scalar(x); }

template <class D>
struct half_listed {
  int before = 1;
  BOOST_HANA_DEFINE_STRUCT(half_listed, (tensor<float, D>, x), (float, epsilon));
  int heads = 1;
  std::vector<std::int64_t> lengths;
  tensor<float, D> unlisted;
  testing::tokenizer words;
};

template <class D>
struct in_the_padding {
  BOOST_HANA_DEFINE_STRUCT(in_the_padding, (tensor<float, D>, x), (float, epsilon));
  int heads = 1;
};

template <class D, int N>
struct nesting {
  struct inner {
    tensor<float, D> x;
  };
  std::array<inner, N> parts;
};

template <class D>
struct constructed {
  BOOST_HANA_DEFINE_STRUCT(constructed, (tensor<float, D>, x), (int, heads));
  constructed(tensor<float, D> values, int count) : x(std::move(values)), heads(count) {}
};

struct fixed {
  near x;
};

template <class D>
struct tied_model {
  BOOST_HANA_DEFINE_STRUCT(tied_model, (linear<float, D>, layer), (tensor<float, D>, head),
                           (tensor<float, D>, frozen), (tensor<float, D>, frozen_too));
};

}  // namespace

TEST_CASE("transfer keeps the members outside the Hana macro") {
  const auto moved =
      transfer<cpu<1>>(half_listed<cpu<0>>{5, number(1), 0.5F, 12, {2, 2}, number(2), {}});
  CHECK((moved.before == 5 && moved.epsilon == 0.5F && moved.heads == 12));
  CHECK(moved.lengths == std::vector<std::int64_t>{2, 2});
  CHECK((value_of(moved.x) == 1 && value_of(moved.unlisted) == 2));
  CHECK(transfer<cpu<1>>(in_the_padding<cpu<0>>{number(1), 0.5F, 12}).heads == 12);
}

TEST_CASE("transfer moves plain and nested structs, and templates that take values") {
  const auto moved = transfer<cpu<1>>(nesting<cpu<0>, 2>{{{{number(1)}, {number(2)}}}});
  CHECK(value_of(moved.parts[1].x) == 2);
  CHECK(transfer<cpu<1>>(constructed<cpu<0>>(number(1), 12)).heads == 12);
  const fixed already{number(3)};
  CHECK(transfer<cpu<0>>(already).x.data() == already.x.data());
}

TEST_CASE("transfer moves the standard library's containers") {
  CHECK(value_of(transfer<cpu<1>>(std::array{number(1), number(2)})[1]) == 2);
  const auto [text, pair] = transfer<cpu<1>>(std::tuple(std::string("a"), std::pair(7, number(3))));
  CHECK((text == "a" && pair.first == 7));
  CHECK(value_of(pair.second) == 3);
  CHECK(value_of(transfer<cpu<1>>(std::map<std::string, near>{{"a", number(4)}}).at("a")) == 4);
  CHECK(value_of(std::get<1>(transfer<cpu<1>>(std::variant<int, near>(number(5))))) == 5);
  CHECK(value_of(transfer<cpu<1>>(std::unordered_map<int, near>{{1, number(4)}}).at(1)) == 4);
  CHECK(value_of(transfer<cpu<1>>(std::list{std::deque{number(9)}}).front().front()) == 9);
  CHECK(value_of(*transfer<cpu<1>>(std::make_unique<near>(number(6)))) == 6);
  CHECK(value_of(*transfer<cpu<1>>(std::make_shared<const near>(number(7)))) == 7);
  CHECK(transfer<cpu<1>>(std::shared_ptr<near>()) == nullptr);
  CHECK(value_of(transfer<cpu<1>>(boost::hana::make_tuple(1, number(8)))[boost::hana::size_c<1>]) ==
        8);
}

DEVICE_TEST("a model that transfer_trainable has moved trains as it would have") {
  const auto layer = make_linear<float, D>(3, 2, 1);
  const auto frozen = ones<float, D>({2});
  const tied_model<D> model{layer, layer.weight.plain(), frozen, frozen};
  const auto add_gradient = []<class On>(const tied_model<On>& m) {
    backward(sum(m.layer(ones<float, On>({1, 3})) * m.frozen) + sum(m.head * m.head));
  };
  add_gradient(model);
  const tied_model<Other> moved = transfer_trainable<Other>(model);
  CHECK(parameters(moved).size() == 2);
  CHECK(moved.frozen.data() == moved.frozen_too.data());
  CHECK_FALSE(moved.frozen.requires_grad());

  const auto before = to_vector(model.head);
  add_gradient(moved);
  adamw(parameters(moved)).step();
  CHECK(to_vector(model.head) == before);
  add_gradient(model);
  adamw(parameters(model)).step();
  CHECK(to_vector(moved.head.grad()) == to_vector(model.head.grad()));
  CHECK(to_vector(moved.head) == to_vector(model.head));
  CHECK(to_vector(moved.head) != before);

  testing::check_usage_error([&] { transfer_trainable<Other>(model.head * 2); }, {"not a leaf"});
  testing::check_usage_error([&] { parameters(transfer<Other>(model)); }, {"transfer_trainable"});
}

DEVICE_TEST("transfer_trainable copies also to the device that a model is on") {
  const auto layer = make_linear<float, D>(3, 2, 1);
  const auto frozen = ones<float, D>({2});
  const tied_model<D> model{layer, layer.weight.plain(), frozen, frozen};
  backward(sum(model.head));
  const tied_model<D> snapshot = transfer_trainable<D>(model);
  CHECK(parameters(snapshot).size() == 2);
  CHECK(snapshot.frozen.data() == snapshot.frozen_too.data());

  const auto before = to_vector(model.head);
  sgd(parameters(model)).step();
  transfer(zeros<float, D>({2}), frozen);
  transfer(zeros<float, D>({2, 3}), model.head.grad());
  CHECK(to_vector(snapshot.head) == before);
  CHECK(to_vector(snapshot.head.grad()) == std::vector(6, 1.0F));
  CHECK(to_vector(snapshot.frozen) == std::vector(2, 1.0F));
}
