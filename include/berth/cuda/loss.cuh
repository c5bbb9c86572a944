// The part of berth/cuda.cuh that the losses need, for a program that uses nothing else.
#pragma once

#include <berth/detail/backend/cuda/parts/epilogue.cuh>
#include <berth/detail/backend/cuda/parts/loss.cuh>
#include <berth/detail/backend/cuda/parts/runtime.cuh>
#include <berth/detail/backend/cuda/parts/select.cuh>
#include <berth/detail/backend/cuda/parts/tensor.cuh>
