// An earlier path of `memory_stats`, which berth/tensor/binding.hpp gives.
#pragma once

#include <berth/detail/backend/device.hpp>
