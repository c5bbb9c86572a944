// One part of berth/cuda.cuh. The kernels of the fused loss's epilogue path.
#pragma once

#include <berth/detail/backend/cuda/parts/epilogue.cuh>
