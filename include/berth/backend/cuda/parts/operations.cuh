// One part of berth/cuda.cuh. The kernels of LayerNorm, sorting, indexing, running sums, logsumexp,
// sin and cos.
#pragma once

#include <berth/detail/backend/cuda/parts/operations.cuh>
