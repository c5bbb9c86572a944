// The snippets of docs/tensors.md and docs/layers.md.
#include <berth/berth.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;
using std::int64_t;

DEVICE_TEST("the page's routing gives each token its experts' weighted answers") {
  const int64_t tokens = 40;
  const auto x = random_normal<float, D>({tokens, 6}, 1);
  const auto scores = random_normal<float, D>({tokens, 8}, 2);
  const auto run_experts = [](const tensor<float, D>& given) { return tanh(given); };

  const auto [weights, experts] = topk(softmax(scores), 2);  // [tokens, 2]
  const auto order = sort(reshape(experts, {-1})).indices;   // the choices, by expert
  const auto owners = reshape(expand(unsqueeze(arange<int64_t, D>(tokens), 1), {tokens, 2}), {-1});
  const auto rows = index_select(owners, 0, order);
  const auto shares = unsqueeze(index_select(reshape(weights, {-1}), 0, order), 1);
  const auto answers = run_experts(index_select(x, 0, rows));  // [2 * tokens, hidden]
  const auto y = index_add(zeros<float, D>(x.shape()), 0, rows, answers * shares);

  CHECK(relative_error(values_of(y), values_of(tanh(x) * sum(weights, 1, keep_axis))) < 1e-6);
}

DEVICE_TEST("the page's layers train") {
  const int64_t hidden = 4;
  const auto x = random_normal<float, D>({3, hidden}, 1);

  const layer_norm<float, D> norm{.weight = trainable(ones<float, D>({hidden})),
                                  .bias = trainable(zeros<float, D>({hidden})),
                                  .epsilon = 1e-5F};
  const auto up = make_linear<float, D>(hidden, 4 * hidden, /*seed=*/1);
  const auto y = gelu_tanh(up(norm(x)));

  CHECK(y.shape() == shape{3, 16});
  CHECK(parameters(norm).size() == 2);
  CHECK(gradient_error([&] { return gelu_tanh(up(norm(x))); }, norm.weight, norm.bias) < 1e-3);
}
