// LayerNorm, against the same formula made of other operations.
#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;

DEVICE_TEST("layer_norm and its three gradients agree with the formula") {
  for_floating_types([]<class T>(T) {
    for (const shape& extents : {shape{5}, shape{2, 19, 72}, shape{2, 2100}}) {
      const auto x = trainable(random_uniform<T, D>(extents, 1, -1, 3));
      const layer_norm<T, D> norm{trainable(random_normal<T, D>({extents[-1]}, 2)),
                                  trainable(random_normal<T, D>({extents[-1]}, 3)), 0.25F};
      const auto upstream = random_normal<T, D>(extents, 4);
      const auto results = [&](const tensor<T, D>& y) {
        backward(y, upstream);
        std::vector<numbers> all{values_of(y)};
        for (const auto& leaf : {x, norm.weight, norm.bias}) {
          all.push_back(values_of(leaf.grad()));
          leaf.zero_grad();
        }
        return all;
      };
      const auto wide = cast<float>(x);
      const auto centred = wide - mean(wide, -1, keep_axis);
      const auto deviation = sqrt(mean(centred * centred, -1, keep_axis) + 0.25F);
      const auto want = results(cast<T>(centred / deviation * norm.weight + norm.bias));
      for (const layout how : layouts) {
        const auto got = results(norm(laid_out(x, how)));
        for (std::size_t i = 0; i < got.size(); ++i) {
          INFO(to_string(extents), " layout ", static_cast<int>(how), " result ", i);
          CHECK(relative_error(got[i], want[i]) < tolerance<T>);
        }
      }
    }
  });
}

DEVICE_TEST("layer_norm adds to a residual's gradient, and survives a large mean") {
  const auto x = trainable(random_normal<float, D>({3, 10}, 1));
  const layer_norm<float, D> norm{ones<float, D>({10}), zeros<float, D>({10}), 1e-5F};
  CHECK(gradient_error([&] { return norm(x) + x; }, x) < 1e-3);
  CHECK(gradient_error([&] { return norm(x) + norm(x); }, x) < 1e-3);
  CHECK(relative_error(values_of(norm(x + 1000)), values_of(norm(x))) < 1e-3);
}

DEVICE_TEST("layer_norm takes no rows, and refuses parameters that do not fit") {
  const auto weight = trainable(ones<float, D>({4}));
  backward(sum(layer_normalize(trainable(ones<float, D>({0, 4})), weight, weight)));
  CHECK(values_of(weight.grad()) == numbers(4, 0.0));
  const auto x = ones<float, D>({2, 4});
  check_usage_error([&] { layer_normalize(x, weight, ones<float, D>({3})); },
                    {"layer_norm", "[3]", "[2, 4]"});
  check_usage_error([&] { layer_normalize(x, weight, weight, -1); }, {"layer_norm", "epsilon"});
}

DEVICE_TEST("a layer that is only given its tensors has the usual epsilon, or scale") {
  const auto padding = zeros<float, D>({1, 4}), gain = ones<float, D>({4});
  const layer_norm<float, D> centred{gain, gain};
  rms_norm<float, D> norm;
  norm.weight = gain;
  CHECK(to_vector(centred(padding)) == std::vector(4, 1.0F));
  CHECK(to_vector(norm(padding)) == std::vector(4, 0.0F));
  CHECK((centred.epsilon == 1e-5F && norm.epsilon == 1e-6F && lora<D>{}.scale == 1));
  CHECK(transfer<Other>(rms_norm<float, D>{gain, 0.5F}).epsilon == 0.5F);
}
