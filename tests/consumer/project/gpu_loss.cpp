// The losses on a GPU need neither OpenBLAS, nor Hana, nor JSON.
#include <berth/loss/cross_entropy.hpp>
#include <berth/loss/linear_cross_entropy.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <iostream>

int main() try {
  using namespace berth;
  const auto hidden = zeros<float, gpu<0>>({4, 8});
  const auto head = zeros<float, gpu<0>>({16, 8});
  const auto labels = zeros<std::int64_t, gpu<0>>({4});
  std::cout << to_scalar(linear_cross_entropy(hidden, head, labels)) << ' '
            << to_scalar(cross_entropy(hidden, labels)) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
