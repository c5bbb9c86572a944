#include <berth/quant/loss.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include "support/test.hpp"

using namespace berth;
using namespace testing;

namespace {

template <class Head, class OfLabels, class OfOptions, bool Accepted>
constexpr bool all_losses() {
  using hidden = const tensor<bf16, gpu<0>>&;
  using labels = const tensor<std::int64_t, OfLabels>&;
  using options = const loss_options<OfOptions>&;
  using buffers = const loss_buffers<bf16, gpu<0>>&;
  return requires(hidden x, Head w, labels y, options o) {
    linear_cross_entropy(x, w, y, o);
  } == Accepted && requires(hidden x, Head w, labels y, options o) {
    token_log_probs(x, w, y, o);
  } == Accepted && requires(hidden x, Head w, labels y, buffers b, options o) {
    linear_cross_entropy_into(x, w, y, b, o);
  } == Accepted;
}

template <class D>
using bf16_weight = weight<bf16, D>;

template <template <class> class Head>
constexpr bool takes_one_device() {
  return all_losses<Head<gpu<0>>, gpu<0>, gpu<0>, true>() &&
         all_losses<Head<gpu<1>>, gpu<0>, gpu<0>, false>() &&
         all_losses<Head<cpu<0>>, gpu<0>, gpu<0>, false>() &&
         all_losses<Head<gpu<0>>, gpu<1>, gpu<0>, false>() &&
         all_losses<Head<gpu<0>>, gpu<0>, gpu<1>, false>();
}
static_assert(takes_one_device<quantized>() && takes_one_device<bf16_weight>());

}  // namespace

DEVICE_TEST("a quantized head gives the losses and gradients of its dequantized matrix") {
  const auto same = [](const tensor<float, D>& got, const tensor<float, D>& want) {
    return relative_error(doubles(to_vector(got)), doubles(to_vector(want))) < 1e-6;
  };
  const auto labels = from_vector<std::int64_t, D>({3, 299, -100, 0, 17, 5}, {2, 3});
  const auto hidden = random_normal<float, D>({2, 3, 72}, 1);
  const auto upstream = random_normal<float, D>({2, 3}, 2);
  for (const quant_format format : {quant_format::nf4, quant_format::int8, quant_format::fp8}) {
    const auto head = quantize(random_normal<float, D>({300, 72}, 3, 0, 0.1F), format);
    const auto plain = dequantize<float>(head);
    const auto x = trainable(hidden);
    const auto copy = trainable(hidden);

    const std::size_t before = memory_usage<D>().in_use;
    const auto loss = linear_cross_entropy(x, head, labels);
    const auto scores = token_log_probs(x, weight<float, D>(head), labels);
    CHECK(memory_usage<D>().in_use - before < head.bytes());  // no dequantized matrix is kept
    const auto want_loss = linear_cross_entropy(copy, plain, labels);
    const auto want_scores = token_log_probs(copy, plain, labels);
    CHECK(same(loss, want_loss));
    CHECK(same(scores, want_scores));

    backward(loss);
    backward(want_loss);
    const auto value = empty<float, D>({});
    const auto gradient = empty<float, D>(hidden.shape());
    linear_cross_entropy_into(hidden, head, labels, {.loss = value, .d_input = gradient});
    CHECK(same(value, want_loss));
    CHECK(same(gradient, copy.grad()));

    backward(scores, upstream);
    backward(want_scores, upstream);
    CHECK(same(x.grad(), copy.grad()));
  }
}

DEVICE_TEST("a plain weight as the head gets its gradient") {
  const auto labels = from_vector<std::int32_t, D>({3, 9});
  const auto hidden = random_normal<float, D>({2, 8}, 1);
  const weight<float, D> head = trainable(random_normal<float, D>({10, 8}, 2));
  const auto copy = trainable(detach(head.plain()));
  backward(linear_cross_entropy(hidden, head, labels));
  backward(linear_cross_entropy(hidden, copy, labels));
  CHECK(to_vector(head.plain().grad()) == to_vector(copy.grad()));
  CHECK(to_vector(copy.grad())[0] != 0);
}
