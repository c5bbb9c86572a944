// One part of berth/cuda.cuh. The kernels of the tensor operations.
#pragma once

#include <berth/detail/backend/cuda/parts/tensor.cuh>
