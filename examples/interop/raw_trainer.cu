// A plain CUDA program that keeps its own buffers, stream and optimizer, and takes only the fused
// loss from berth. From the repository's root:
//
//   nvcc -std=c++20 -O2 -arch=sm_75 -I include examples/interop/raw_trainer.cu -lcublas -o trainer
#include <berth/cuda/loss.cuh>
#include <berth/loss/linear_cross_entropy.hpp>
#include <berth/tensor/create.hpp>

#include <cstdio>
#include <random>

constexpr int rows = 64, width = 32, vocabulary = 96;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
auto to_card(const std::vector<T>& values, cudaStream_t stream) {
  T* data = nullptr;
  const std::size_t bytes = values.size() * sizeof(T);
  check(cudaMalloc(&data, bytes));
  std::unique_ptr<T, cudaError_t (*)(void*)> buffer(data, cudaFree);
  check(cudaMemcpyAsync(data, values.data(), bytes, cudaMemcpyHostToDevice, stream));
  return buffer;
}

__global__ void descend(float* weight, const float* gradient, float rate) {
  const unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  weight[at] -= rate * gradient[at];
}

// Returns the last loss.
float train(cudaStream_t stream) {
  std::mt19937 random(1);
  std::vector<float> states(std::size_t{rows} * width);
  std::vector<int> tokens(rows);
  for (float& value : states) value = std::normal_distribution<float>()(random);
  for (int& token : tokens) token = static_cast<int>(random() % vocabulary);
  const std::vector<float> zeros(std::size_t{vocabulary} * width);
  const auto hidden = to_card(states, stream);
  const auto labels = to_card(tokens, stream);
  const auto weight = to_card(zeros, stream);
  const auto d_weight = to_card(zeros, stream);
  const auto loss = to_card(std::vector<float>(1), stream);

  using card = berth::gpu<0>;
  using berth::wrap;
  float value = 0;
  for (int step = 1; step <= 20; ++step) {
    // Queued on `stream`. Nothing is copied, and the host does not wait.
    berth::linear_cross_entropy_into(wrap<card>(hidden.get(), {rows, width}),
                                     wrap<card>(weight.get(), {vocabulary, width}),
                                     wrap<card>(labels.get(), {rows}),
                                     {.loss = wrap<card>(loss.get(), {}),
                                      .d_weight = wrap<card>(d_weight.get(), {vocabulary, width})});

    const cudaLaunchConfig_t shape{vocabulary, width, 0, stream, nullptr, 0};
    check(cudaLaunchKernelEx(&shape, descend, weight.get(), d_weight.get(), 4.0F));

    if (step > 1 && step % 5 != 0) continue;
    check(cudaMemcpyAsync(&value, loss.get(), sizeof value, cudaMemcpyDeviceToHost, stream));
    berth::synchronize<card>();  // also reports a label outside the vocabulary
    std::printf("step %d: loss %.4f\n", step, static_cast<double>(value));
  }
  return value;
}

int main() try {
  if (berth::gpu_count() == 0) {
    std::puts("skipped: this example needs a GPU, and there is none");
    return 77;
  }
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  berth::use_stream<berth::gpu<0>>(stream);
  const float loss = train(stream);
  berth::use_stream<berth::gpu<0>>();
  check(cudaStreamDestroy(stream));
  return loss < 0.2F ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
