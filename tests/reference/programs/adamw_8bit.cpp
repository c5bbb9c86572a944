// berth's side of test_adamw_8bit.py: 8-bit AdamW's steps on tensors from a file.
//   adamw_8bit GIVEN STATE
// GIVEN has "weight", and its gradients "0", "1", ... STATE gets the training state.
#include <berth/nn/parameters.hpp>
#include <berth/optim/training_state.hpp>
#include <berth/tensor/autograd.hpp>

#include <cstdio>

using namespace berth;

int main(int argc, char** argv) try {
  detail::require(argc == 3, "usage: adamw_8bit GIVEN STATE");
  const safetensors_file given(argv[1]);
  const auto weight = trainable(given.load<float, cpu<0>>("weight"));
  adamw optimizer({parameter("w", weight)}, {.learning_rate = 0.01, .eight_bit = true});
  for (int step = 0; given.contains(std::to_string(step)); ++step) {
    backward(weight, given.load<float, cpu<0>>(std::to_string(step)));
    optimizer.step();
    optimizer.zero_grad();
  }
  training_state::save(argv[2], optimizer);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "adamw_8bit: %s\n", error.what());
  return 1;
}
