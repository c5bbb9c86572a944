// Picks its device at run time: choose_device [--device cpu:0 | cuda:1].
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <iostream>

using namespace berth;

// Fits a line by gradient descent. Nothing in here knows which kind of device it is on.
template <Device D>
void fit() {
  const auto x = random_normal<float, D>({256, 2}, 1);
  const auto y = matmul(x, from_vector<float, D>({2, -3}, {2, 1}));
  auto weight = zeros<float, D>({2, 1});
  for (int step = 0; step < 100; ++step) {
    const auto leaf = trainable(weight);
    const auto error = matmul(x, leaf) - y;
    backward(mean(error * error));
    weight = weight - leaf.grad() * 0.25F;
  }
  const auto found = to_vector(weight);
  std::cout << device_name<D>() << " found y = " << found[0] << " a + " << found[1] << " b\n";
}

int main(int argc, char** argv) try {
  if (argc != 1 && (argc != 3 || std::string_view(argv[1]) != "--device")) {
    std::cerr << "usage: choose_device [--device cpu:N | cuda:N]\n";
    return 1;
  }
  const std::string name = argc == 3 ? argv[2] : gpu_count() > 0 ? "cuda:0" : "cpu:0";
  if (parse_devices(name)[0].kind == device_kind::gpu && gpu_count() == 0) {
    std::cout << "skipped: " << name << " needs a GPU, and there is none\n";
    return 77;
  }
  // `fit` is compiled twice, for cpu<0> and gpu<0>. The flag decides which GPU gpu<0> is.
  with_devices<1>(name, []<Device D>(D) { fit<D>(); });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
