// What each of two separately compiled parts of a program can be asked to do with berth.
#pragma once

#include <berth/tensor/tensor.hpp>

using on_first = berth::tensor<float, berth::cpu<0>>;
using on_second = berth::tensor<float, berth::cpu<1>>;

struct side {
  void (*bind)(const char* list);
  std::string (*name_of_second)();
  on_first (*leaf)(float value);
  on_second (*square_and_move)(const on_first& x);
  void (*backward)(const on_second& loss);
  float (*gradient)(const on_first& x);
  std::size_t (*bytes_on_first)();
  void (*enqueue)(std::function<void()> work);
  void (*synchronize)();
  void (*without_gradients)(const std::function<void()>& work);
  std::array<const void*, 3> kernel_keys;
};

[[gnu::visibility("default")]] side first_side();
[[gnu::visibility("default")]] side second_side();
