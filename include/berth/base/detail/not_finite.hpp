// What berth throws when a model's weights have gone wrong, rather than a caller or a device.
#pragma once

#include <berth/base/detail/config.hpp>

#include <stdexcept>

namespace berth::detail {

/// In a job, every rank throws it at the same step.
struct BERTH_SHARED not_finite : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace berth::detail
