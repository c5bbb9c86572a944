// One part of berth/cuda.cuh. The kernels of quantized weights.
#pragma once

#include <berth/detail/backend/cuda/parts/quant.cuh>
