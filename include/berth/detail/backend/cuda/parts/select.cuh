// The compaction of counted tokens, a part of its own because CUB is slow to compile.
#pragma once

#include <berth/detail/backend/cuda/select.cuh>

namespace berth::detail {

BERTH_REGISTRATION void register_select_kernels() {
  register_launcher<select_tokens_kernel, launch_select_tokens>();
}

}  // namespace berth::detail
