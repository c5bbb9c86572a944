// The convolutions, against their definition in float64.
#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;
using std::int64_t;

namespace {

plain exact_convolution(const plain& x, const plain& w, const conv_options& options) {
  const auto &in = x.extents, &taps = w.extents;
  const auto [stride, padding, dilation, groups] = options;
  const int64_t height =
      (in[2] + 2 * padding.height - dilation.height * (taps[2] - 1) - 1) / stride.height + 1;
  const int64_t width =
      (in[3] + 2 * padding.width - dilation.width * (taps[3] - 1) - 1) / stride.width + 1;
  return tabulate({in[0], taps[0], height, width}, [&](int64_t at) {
    const int64_t out = at / (height * width) % taps[0], sample = at / (height * width * taps[0]);
    const int64_t count = taps[1] * taps[2] * taps[3];
    double total = 0;
    for (int64_t k = 0; k < count; ++k) {
      const int64_t channel = out / (taps[0] / options.groups) * taps[1] + k / (taps[2] * taps[3]);
      const int64_t i = at / width % height * options.stride.height +
                        k / taps[3] % taps[2] * options.dilation.height - options.padding.height;
      const int64_t j = at % width * options.stride.width + k % taps[3] * options.dilation.width -
                        options.padding.width;
      if (i < 0 || i >= in[2] || j < 0 || j >= in[3]) continue;
      total += w.broadcast_at(taps, out * count + k) *
               x.broadcast_at(in, ((sample * in[1] + channel) * in[2] + i) * in[3] + j);
    }
    return total;
  });
}

}  // namespace

DEVICE_TEST("conv2d takes strides, padding, dilation and groups") {
  const auto check = []<class T>(T, const shape& weight, const conv_options& options) {
    check_operation<T, D>(
        [&](const auto& x, const auto& w) { return conv2d(x, w, {}, options); },
        [&](const plain& x, const plain& w) { return exact_convolution(x, w, options); },
        {2, 4, 5, 4}, weight);
  };
  check(float{}, {3, 4, 2, 3}, {});
  check(float{}, {6, 2, 3, 2},
        {.stride = {2, 1}, .padding = {1, 2}, .dilation = {1, 2}, .groups = 2});
  check(bf16{}, {4, 1, 2, 2}, {.stride = 3, .padding = 1, .groups = 4});
}

DEVICE_TEST("conv1d is a layer with a bias, and its batch axis is optional") {
  const convolution<float, D> layer{trainable(from_vector<float, D>({1, 10, 100}, {1, 1, 3})),
                                    trainable(full<float, D>({1}, 0.5F)),
                                    {.stride = 2, .padding = 1}};
  const auto x = trainable(from_vector<float, D>({1, 2, 3, 4, 5}, {1, 5}));
  CHECK(values_of(layer(x)) == numbers{210.5, 432.5, 54.5});
  CHECK(layer(repeat(x, {4, 1, 1})).shape() == shape{4, 1, 3});
  CHECK(layer(zeros<float, D>({0, 1, 5})).shape() == shape{0, 1, 3});
  CHECK(gradient_error([&] { return layer(x); }, x, layer.weight, layer.bias) < 1e-3);
  CHECK(parameters(transfer_trainable<Other>(layer)).size() == 2);
  check_usage_error([&] { layer(zeros<float, D>({2, 5})); }, {"conv1d", "2 input channels"});
  check_usage_error([&] { conv1d(slice(x, 1, 0, 2), layer.weight); }, {"kernel of 3", "2 padded"});
  check_usage_error([&] { conv1d(x, layer.weight, {}, {.stride = 0}); }, {"stride"});
  check_usage_error([&] { conv2d(x, layer.weight); }, {"conv2d", "[1, 5]"});
}

TEST_CASE("a convolution of more samples than are unfolded at once sums over all of them") {
  using D = cpu<0>;
  const auto x = trainable(expand(reshape(arange<float, D>(3), {3, 1, 1}), {3, 1, 6143}));
  const auto weight = trainable(ones<float, D>({1, 1, 2048}));  // two samples at a time
  const auto y = conv1d(x, weight);
  CHECK(values_of(select(y, 2, -1)) == numbers{0, 2048, 4096});
  backward(sum(y));
  CHECK(values_of(weight.grad()) == numbers(2048, 3 * 4096));
  CHECK(values_of(select(x.grad(), 2, 3000)) == numbers(3, 2048));
}
