// 8-bit AdamW. tests/reference/test_adamw_8bit.py compares it with bitsandbytes.
#include <berth/berth.hpp>
#include <berth/optim/training_state.hpp>

#include "support/test.hpp"

using namespace berth;
using namespace testing;

namespace {

/// The first parameter ends within a block and within a pack, and the second is too small for
/// codes.
template <class T, class D>
struct run {
  explicit run(bool eight_bit)
      : optimizer(parameters(boost::hana::make_tuple(large, small)),
                  {.learning_rate = 0.01, .decay_only_matrices = true, .eight_bit = eight_bit}) {}

  run& steps(unsigned first, unsigned end) {
    for (unsigned step = first; step < end; ++step) {
      for (const auto* each : {&large, &small})
        backward(*each, random_normal<float, D>(each->shape(), 10 + step));
      optimizer.step();
      optimizer.zero_grad();
    }
    return *this;
  }

  tensor<T, D> large = trainable(zeros<T, D>({3, 2777})), small = trainable(zeros<T, D>({4095}));
  adamw optimizer;
};

}  // namespace

DEVICE_TEST("8-bit AdamW takes a quarter of the memory, and stays near the float steps") {
  const std::size_t before = memory_usage<D>().in_use;
  run<float, D> plain(false);
  const std::size_t plain_bytes = memory_usage<D>().in_use - before;
  run<float, D> coded(true);
  // 33 blocks have two scales each, and the levels take 2 KiB.
  CHECK(memory_usage<D>().in_use - before == 2 * plain_bytes - 6UL * 8331 + 33UL * 8 + 2048);

  // The first step uses its moments before they are quantized.
  CHECK(relative_error(values_of(coded.steps(0, 1).large), values_of(plain.steps(0, 1).large)) <
        1e-6);
  const double error =
      relative_error(values_of(coded.steps(1, 6).large), values_of(plain.steps(1, 6).large));
  CHECK((error > 1e-3 && error < 0.02));
  CHECK(values_of(coded.small) == values_of(plain.small));

  const auto kept = values_of(coded.large);
  backward(coded.large, ones<float, D>(coded.large.shape()));
  coded.optimizer.step(full<bool, D>({}, false));
  CHECK(values_of(coded.large) == kept);
}

DEVICE_TEST("8-bit AdamW resumes exactly, and its checkpoints are those of float AdamW") {
  const scratch_folder folder;
  const auto file = folder.path() / "state.safetensors";
  const auto resumed = [&](bool saved_in_8_bits, bool restored_in_8_bits) {
    run<bf16, D> first(saved_in_8_bits), second(restored_in_8_bits);
    training_state::save(file, first.steps(0, 2).optimizer);
    training_state(file).restore(second.optimizer);
    return values_of(second.steps(2, 4).large);
  };
  const auto want = values_of(run<bf16, D>(true).steps(0, 4).large);
  CHECK(resumed(true, true) == want);
  CHECK(relative_error(resumed(true, false), want) < 0.02);
  CHECK(relative_error(resumed(false, true), want) < 0.02);
}

DEVICE_TEST("a second moment far below its block's largest does not blow up an 8-bit step") {
  const auto weights = trainable(zeros<float, D>({4096}));
  adamw optimizer(parameters(weights), {.learning_rate = 1, .weight_decay = 0, .eight_bit = true});
  std::vector<float> gradient(4096, 1e-4F);  // its square is below the lowest level
  gradient[0] = 1;
  backward(weights, from_vector<float, D>(gradient));
  optimizer.step();
  optimizer.zero_grad();
  backward(weights, zeros<float, D>({4096}));
  optimizer.step();
  CHECK(std::ranges::min(values_of(weights)) > -2);
}
