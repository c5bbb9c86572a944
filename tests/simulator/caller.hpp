// CUDA calls that a test makes as a user's own code would.
#pragma once

#include <cuda_runtime.h>
#include <doctest/doctest.h>

namespace testing {

inline int current_gpu() {
  int card = -1;
  REQUIRE(cudaGetDevice(&card) == cudaSuccess);
  return card;
}

inline cudaStream_t stream_on(int card) {
  cudaStream_t stream = nullptr;
  REQUIRE(cudaSetDevice(card) == cudaSuccess);
  REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  return stream;
}

}  // namespace testing
