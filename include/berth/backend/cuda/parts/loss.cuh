// One part of berth/cuda.cuh. The kernels of the losses' row pass, and those that move rows.
#pragma once

#include <berth/detail/backend/cuda/parts/loss.cuh>
