// Writing parameters and gradients between an optimizer's steps.
#include <berth/berth.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;
using numbers = std::vector<double>;

DEVICE_TEST("compound assignment under no_grad changes what the optimizer trains") {
  auto w = trainable(full<float, D>({2}, 6));
  sgd optimizer(parameters(w), {.learning_rate = 1});
  {
    const no_grad off;
    w += 2;
    w -= ones<float, D>({1});
    w *= w;
    w /= 7;
  }
  backward(sum(w));
  optimizer.step();
  CHECK(values_of(w) == numbers{6, 6});
  CHECK(optimizer.parameters()[0].values() == std::vector<float>{6, 6});
}

DEVICE_TEST("compound assignment in a forward pass leaves a parameter alone") {
  const auto w = trainable(ones<float, D>({2}));
  const auto doubled = [](tensor<float, D> x) { return x *= 2; };
  CHECK(values_of(doubled(w)) == numbers{2, 2});
  CHECK(values_of(recompute([&](const auto& x) { return x + doubled(w); }, w)) == numbers{3, 3});
  const no_grad off;
  CHECK(values_of(
            custom_op(doubled, [](const auto& g, const auto&) { return g; }, w)) == numbers{2, 2});
  auto rows = w;
  rows += ones<float, D>({3, 2});
  CHECK(rows.shape() == shape{3, 2});
  CHECK(values_of(w) == numbers{1, 1});
}

DEVICE_TEST("a write to a 16-bit parameter is kept, and its other elements keep their low bits") {
  const auto check = []<class T>(T) {
    // 1024 - 1/8 rounds to 1024 in both types, so only the master copy knows of the first step.
    auto w = trainable(full<T, D>({2}, 1024));
    sgd optimizer(parameters(w), {.learning_rate = 0.125});
    const scratch_folder folder;
    const auto master = [&] {
      training_state::save(folder.path() / "state", optimizer);
      const safetensors_file file(folder.path() / "state");
      return values_of(file.template load<float, D>("weight."));
    };
    backward(sum(w));
    optimizer.step();
    transfer(full<T, D>({1}, 5), slice(detach(w), 0, 0, 1));
    optimizer.step(full<bool, D>({}, false));
    optimizer.step();
    CHECK(values_of(w) == numbers{4.875, 1024});
    CHECK(master() == numbers{4.875, 1023.75});
    {
      const no_grad off;
      w *= 2;
    }
    CHECK(master() == numbers{9.75, 2048});
  };
  check(bf16{});
  check(f16{});
}

DEVICE_TEST("a written gradient is kept, and one that is only read is still absent") {
  const auto written = trainable(ones<float, D>({2})), read = trainable(ones<float, D>({2}));
  sgd optimizer(parameters(std::tuple(written, read)), {.learning_rate = 1, .weight_decay = 0.5});
  transfer(ones<float, Other>({1}), slice(written.grad(), 0, 1, 2));
  CHECK(values_of(read.grad()) == numbers{0, 0});
  optimizer.step();
  CHECK(values_of(written) == numbers{0.5, -0.5});
  CHECK(values_of(read) == numbers{1, 1});

  backward(sum(written + read));
  CHECK(values_of(written.grad()) == numbers{1, 2});
  optimizer.step();
  CHECK(values_of(read) == numbers{-0.5, -0.5});
}
