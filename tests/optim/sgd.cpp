#include <berth/berth.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

DEVICE_TEST("SGD takes PyTorch's steps on every device") {
  // torch.optim.SGD of PyTorch 2.16, from the same weights and with the same loop.
  const std::vector<std::pair<sgd_options, std::vector<double>>> runs{
      {{.learning_rate = 0.05}, {0.593957186, -10.2321482, 0.378309548}},
      {{.learning_rate = 0.05, .momentum = 0.9}, {0.069003202, -21.670496, 0.224470511}},
      {{.learning_rate = 0.05, .momentum = 0.9, .weight_decay = 0.1},
       {0.0427824594, -21.0769558, 0.207941115}},
      {{.learning_rate = 0.05, .momentum = 0.8, .weight_decay = 0.1, .nesterov = true},
       {0.12636663, -95.3796921, 0.206569135}}};
  for (const auto& [options, want] : runs) {
    const auto start = from_vector<float, D>({1, -2, 0.5});
    const auto large = trainable(expand(start, {3001, 3}));  // several pieces of one launch
    const auto far = trainable(transfer<Other>(start));
    sgd optimizer({{"large", large}, {"far", far}}, options);
    for (int step = 0; step < 5; ++step) {
      if (step != 2) backward(sum(large * large * large) + transfer<D>(sum(far * far * far)));
      optimizer.step();
      optimizer.zero_grad();
    }
    for (const auto& got : {values_of(far), values_of(slice(large, 0, 0, 1)),
                            values_of(slice(large, 0, 3000, 3001))}) {
      for (std::size_t i = 0; i < 3; ++i) CHECK(got[i] == doctest::Approx(want[i]).epsilon(1e-6));
    }
  }
}

DEVICE_TEST("SGD's updates too small for bf16 add up in the master weights") {
  const auto weights = trainable(ones<bf16, D>({2}));
  sgd optimizer(parameters(weights), {.learning_rate = 0x1p-11});
  backward(sum(weights));
  for (int step = 0; step < 64; ++step) optimizer.step();
  CHECK(values_of(weights) == std::vector<double>(2, 1 - 0x1p-5));
}

DEVICE_TEST("a step that SGD skips changes neither the weights nor the momentum") {
  const auto w = trainable(ones<float, Other>({1}));
  sgd optimizer(parameters(w), {.learning_rate = 0.25, .momentum = 0.5});
  const auto step = [&](float slope) {
    const auto loss = w * slope;
    backward(loss);
    const auto norm = clip_grad_norm<D>(optimizer.parameters(), 2);
    optimizer.step(isfinite(norm));  // skipped on every device after an overflow
    optimizer.zero_grad();
    return to_scalar(w);
  };
  CHECK(step(1) == 0.75F);
  CHECK(step(INFINITY) == 0.75F);
  CHECK(step(8) == doctest::Approx(0.75 - 0.25 * 2.5));
}

TEST_CASE("SGD refuses bad options by name") {
  const parameter_list one = parameters(trainable(ones<float, cpu<0>>({1})));
  check_usage_error([] { sgd({}); }, {"sgd", "no trainable"});
  check_usage_error([&] { sgd(one, {.learning_rate = -1}); }, {"sgd", "learning rate -1"});
  check_usage_error([&] { sgd(one, {.momentum = NAN}); }, {"momentum"});
  check_usage_error([&] { sgd(one, {.weight_decay = -1}); }, {"weight_decay -1"});
  check_usage_error([&] { sgd(one, {.nesterov = true}); }, {"nesterov", "momentum"});
  check_usage_error([&] { sgd(one).step(ones<bool, cpu<0>>({2})); }, {"condition", "[2]"});
}

DEVICE_TEST("a state without a loss scaler continues on another device as if unbroken") {
  const scratch_folder folder;
  const auto file = folder.path() / "state.safetensors";
  const auto step = [](sgd& optimizer, const auto& weights) {
    backward(sum(weights * weights));
    optimizer.step();
    optimizer.zero_grad();
    return values_of(weights);
  };
  const auto weights = trainable(random_normal<bf16, D>({40}, 1));
  sgd optimizer(parameters(weights, "w"), {.learning_rate = 0.01, .momentum = 0.9});
  step(optimizer, weights);
  training_state::save(file, optimizer, {{"step", "1"}});

  const auto moved = trainable(zeros<bf16, Other>({40}));
  sgd resumed(parameters(moved, "w"), {.learning_rate = 0.01, .momentum = 0.9});
  const training_state state(file);
  loss_scaler<D> scaler;
  CHECK(!state.has_loss_scaler());
  check_mentions(message_of<file_error>([&] { state.restore(resumed, scaler); }),
                 {"no loss scaler"});
  adamw other(parameters(moved, "w"));
  check_mentions(message_of<file_error>([&] { state.restore(other); }), {"first_moment.w"});
  sgd plain(parameters(moved, "w"));
  check_mentions(message_of<file_error>([&] { state.restore(plain); }), {"momentum.w"});
  CHECK(values_of(moved) == std::vector<double>(40, 0));

  state.restore(resumed);
  CHECK(state.note("step") == "1");
  for (int i = 0; i < 4; ++i) CHECK(step(resumed, moved) == step(optimizer, weights));
}
