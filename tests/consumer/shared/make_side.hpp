#pragma once

#include "side.hpp"

#include <berth/berth.hpp>
#include <berth/detail/backend/kernels/map.hpp>

// Unnamed, so that each file has its own. Not lambdas: nvcc 13 garbles those in this initializer.
namespace {

using berth::cpu;

void bind_list(const char* list) { berth::bind_devices(list); }
std::string name_of_second() { return berth::device_name<cpu<1>>(); }
on_first leaf(float value) { return berth::trainable(berth::full<float, cpu<0>>({1}, value)); }
on_second square_and_move(const on_first& x) { return berth::transfer<cpu<1>>(x * x); }
void run_backward(const on_second& loss) { berth::backward(loss); }
float gradient(const on_first& x) { return berth::to_scalar(x.grad()); }
std::size_t bytes_on_first() { return berth::memory_usage<cpu<0>>().in_use; }
void queue_work(std::function<void()> work) { berth::enqueue<cpu<0>>(std::move(work)); }
void wait_for_work() { berth::synchronize<cpu<0>>(); }

void without_gradients(const std::function<void()>& work) {
  const berth::no_grad off;
  work();
}

std::array<const void*, 3> kernel_keys() {
  using namespace berth::detail;
  return {key_of<iota_kernel>(), key_of<map_kernel<float>>(), key_of<map_kernel<i64>>()};
}

side make_side() {
  return {bind_list,      name_of_second, leaf,          square_and_move,   run_backward, gradient,
          bytes_on_first, queue_work,     wait_for_work, without_gradients, kernel_keys()};
}

}  // namespace
