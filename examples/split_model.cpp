// Trains a two-layer classifier with one layer on each of two devices.
#include <berth/berth.hpp>

#include <iostream>

using namespace berth;

template <class First, class Second>
struct classifier {
  BOOST_HANA_DEFINE_STRUCT(classifier, (linear<float, First>, hidden),
                           (linear<float, Second>, output));

  tensor<float, Second> operator()(const tensor<float, First>& x) const {
    return output(transfer<Second>(relu(hidden(x))));  // does not compile without the transfer
  }
};

template <Device First, Device Second>
void train() {
  const classifier<First, Second> model{make_linear<float, First>(16, 64, 1),
                                        make_linear<float, Second>(64, 4, 2)};
  adamw optimizer(parameters(model), {.learning_rate = 1e-2});
  std::cout << "hidden layer on " << device_name<First>() << ", output layer on "
            << device_name<Second>() << '\n';

  for (std::uint64_t step = 1; step <= 200; ++step) {
    // The task: which of the first four inputs is the largest?
    const auto x = random_normal<float, First>({128, 16}, 100 + step);
    const auto labels = transfer<Second>(argmax(slice(x, 1, 0, 4)));

    const auto loss = cross_entropy(model(x), labels);
    backward(loss);  // each gradient arrives on its own layer's device
    clip_grad_norm<First>(optimizer.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();

    // Only reading a value waits for the devices.
    if (step == 1 || step % 50 == 0)
      std::cout << "step " << step << ": loss " << to_scalar(loss) << '\n';
  }
}

int main() try {
  if (gpu_count() == 0) {
    train<cpu<0>, cpu<1>>();
  } else {
    bind_devices(gpu_count() > 1 ? "cuda:0,cuda:1" : "cuda:0,cuda:0");
    train<gpu<0>, gpu<1>>();
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
