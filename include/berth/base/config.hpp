// `BERTH_HOST_DEVICE`, for a function that host code and kernels both call.
#pragma once

#include <berth/base/detail/config.hpp>
