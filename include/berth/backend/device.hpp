// An earlier path of `memory_stats`, which berth/base/device.hpp gives.
#pragma once

#include <berth/detail/backend/device.hpp>
