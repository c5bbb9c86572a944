// The CUDA back end. A program that runs on GPUs includes this in a .cu file and links cuBLAS, or
// links the CMake target berth::cuda, which compiles each part as a file of its own.
#pragma once

#include <berth/backend/cuda/parts/epilogue.cuh>
#include <berth/backend/cuda/parts/layers.cuh>
#include <berth/backend/cuda/parts/loss.cuh>
#include <berth/backend/cuda/parts/operations.cuh>
#include <berth/backend/cuda/parts/quant.cuh>
#include <berth/backend/cuda/parts/runtime.cuh>
#include <berth/backend/cuda/parts/select.cuh>
#include <berth/backend/cuda/parts/tensor.cuh>
