// A weight that a parameter list has twice.
#include <berth/berth.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

DEVICE_TEST("a weight that is listed twice is clipped and stepped once") {
  const auto w = trainable(ones<float, D>({1}));
  const parameter_list joined{{"encoder", w}, {"decoder", w}};
  backward(w * 4);
  CHECK(to_scalar(clip_grad_norm<Other>(joined, 2)) == 4);
  CHECK(to_scalar(w.grad()) == doctest::Approx(2));
  adamw(joined, {.learning_rate = 0.1, .weight_decay = 0}).step();
  CHECK(to_scalar(w) == doctest::Approx(0.9));
  sgd(joined, {.learning_rate = 0.1}).step();
  CHECK(to_scalar(w) == doctest::Approx(0.7));
}

DEVICE_TEST("a weight that is listed twice is saved once, and restored under either name") {
  const scratch_folder folder;
  const auto file = folder.path() / "state.safetensors";
  const auto w = trainable(full<bf16, D>({1}, 3));
  training_state::save(file, sgd({{"encoder", w}, {"decoder", w}}));
  CHECK(safetensors_file(file).names().size() == 1);
  const auto fresh = trainable(zeros<bf16, Other>({1}));
  sgd reordered({{"decoder", fresh}, {"encoder", fresh}});
  training_state(file).restore(reordered);
  CHECK(values_of(fresh) == std::vector<double>{3});

  // As the first release wrote it: all of the state under both names.
  const auto separate = [] { return trainable(full<float, D>({1}, 5)); };
  training_state::save(file, adamw({{"encoder", separate()}, {"decoder", separate()}}),
                       loss_scaler<D>{});
  adamw joined({{"encoder", fresh}, {"decoder", fresh}});
  training_state(file).restore(joined);
  CHECK(values_of(fresh) == std::vector<double>{5});
}

DEVICE_TEST("two trainable tensors over the same elements are refused") {
  const auto values = ones<float, D>({4});
  const auto part = [&](int first, int last) { return trainable(slice(values, 0, first, last)); };
  check_usage_error([&] { adamw({{"a", part(0, 3)}, {"b", part(2, 4)}}); },
                    {"adamw", "'a' and 'b'", "same elements"});
  CHECK(adamw({{"a", part(0, 2)}, {"b", part(2, 4)}}).parameters().size() == 2);
}
