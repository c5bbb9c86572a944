// CUDA calls that a test makes as a user's own code would.
#pragma once

#include <cuda_runtime.h>
#include <doctest/doctest.h>

namespace testing {

inline int current_gpu() {
  int gpu = -1;
  REQUIRE(cudaGetDevice(&gpu) == cudaSuccess);
  return gpu;
}

inline cudaStream_t stream_on(int gpu) {
  cudaStream_t stream = nullptr;
  REQUIRE(cudaSetDevice(gpu) == cudaSuccess);
  REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  return stream;
}

}  // namespace testing
