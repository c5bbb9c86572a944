// The CUDA back end. A program that runs on GPUs includes this in a .cu file and links cuBLAS, or
// links the CMake target berth::cuda, which compiles each part as a file of its own.
#pragma once

#include <berth/detail/backend/cuda/parts/decoding.cuh>
#include <berth/detail/backend/cuda/parts/epilogue.cuh>
#include <berth/detail/backend/cuda/parts/experts.cuh>
#include <berth/detail/backend/cuda/parts/layers.cuh>
#include <berth/detail/backend/cuda/parts/loss.cuh>
#include <berth/detail/backend/cuda/parts/operations.cuh>
#include <berth/detail/backend/cuda/parts/quant.cuh>
#include <berth/detail/backend/cuda/parts/recurrent.cuh>
#include <berth/detail/backend/cuda/parts/runtime.cuh>
#include <berth/detail/backend/cuda/parts/select.cuh>
#include <berth/detail/backend/cuda/parts/split_loss.cuh>
#include <berth/detail/backend/cuda/parts/tensor.cuh>
