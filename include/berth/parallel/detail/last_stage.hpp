// How a stage learns that nothing comes after it.
#pragma once

#include <berth/base/detail/config.hpp>

namespace berth::detail {

/// True while this thread runs a pipeline's last stage. If that is recorded, the pipeline
/// back-propagates from its result, with a gradient of 1.
BERTH_SHARED inline bool& in_last_stage() {
  thread_local bool last = false;
  return last;
}

}  // namespace berth::detail
