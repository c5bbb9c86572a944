// One part of berth/cuda.cuh. Makes GPUs available to the program.
#pragma once

#include <berth/detail/backend/cuda/parts/runtime.cuh>
