// One part of berth/cuda.cuh. The kernels of the layers and the optimizer.
#pragma once

#include <berth/detail/backend/cuda/parts/layers.cuh>
