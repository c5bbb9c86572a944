// clone, detach and cast of a whole model.
#include <berth/berth.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

template <class T, class A, class B>
struct copied_model {
  BOOST_HANA_DEFINE_STRUCT(copied_model, (embedding<T, A>, table), (tensor<T, A>, head),
                           (std::vector<linear<T, B>>, layers), (tensor<int, B>, counts));
  float slope = 1;
};

template <class A, class B>
copied_model<float, A, B> model_to_copy() {
  const auto tied = trainable(random_normal<float, A>({5, 64}, 1));
  const auto packed = quantize(random_normal<float, B>({4, 64}, 2), quant_format::nf4);
  return {{tied, {}},
          tied,
          {make_linear<float, B>(64, 4, 3), {packed, {}, make_lora<B>({4, 64}, 2, 1, 4)}},
          arange<int, B>(3),
          0.5F};
}

}  // namespace

DEVICE_TEST("a model's clone trains by itself, with its ties, on the same devices") {
  const auto model = model_to_copy<D, Other>();
  const auto copy = clone(model);
  CHECK(parameters(copy).size() == 5);
  CHECK(copy.head.data() == copy.table.weight.data());
  CHECK(copy.counts.data() != model.counts.data());
  CHECK(copy.slope == 0.5F);
  const auto before = values_of(model.head);
  CHECK(values_of(copy.head) == before);
  sgd optimizer(parameters(copy), {.learning_rate = 1});
  backward(sum(copy.head));
  optimizer.step();
  CHECK(values_of(copy.table.weight) == values_of(model.head - 1));
  CHECK(values_of(model.head) == before);

  auto computed = model;
  computed.head = model.head * 2;
  check_usage_error([&] { clone(computed); }, {"clone", "leaf"});
}

DEVICE_TEST("a detached model shares its elements, and has no parameters") {
  const auto model = model_to_copy<D, Other>();
  const auto frozen = detach(model);
  CHECK(parameters(frozen).empty());
  CHECK(frozen.layers[0].bias.data() == model.layers[0].bias.data());
  CHECK_FALSE(frozen.layers[1](ones<float, Other>({1, 64})).requires_grad());
}

DEVICE_TEST("a cast model keeps its ties, its quantized weights and its float adapters") {
  const auto model = model_to_copy<D, Other>();
  const copied_model<bf16, D, Other> half = cast<bf16>(model);
  CHECK(parameters(half).size() == 5);
  CHECK(values_of(half.head) == values_of(cast<bf16>(model.head)));
  CHECK(half.layers[1].weight.is_quantized());
  const auto x = random_normal<float, Other>({3, 64}, 5);
  for (const std::size_t i : {0U, 1U})
    CHECK(relative_error(values_of(half.layers[i](cast<bf16>(x))), values_of(model.layers[i](x))) <
          1e-2);
}
