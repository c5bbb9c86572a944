// Registers oneDNN's GEMM with the CPU's back end.
#pragma once

#include <berth/detail/backend/cpu/onednn.hpp>
#include <berth/tensor/detail/registry.hpp>

#include <unistd.h>

namespace berth::detail {

/// oneDNN frees its generated code in static destructors that it registers at any time, so they may
/// run before every `atexit` handler, and under a GEMM that is still queued. Only the destructors
/// of the main thread's thread-local objects come earlier.
struct drain_before_exit {
  ~drain_before_exit() {  // NOLINT(bugprone-exception-escape): only a worker's wait throws
    if (gettid() == getpid()) registry::instance().drain_cpus();
  }
};

BERTH_REGISTRATION void register_onednn() {
  thread_local const drain_before_exit guard;
  backend_of(device_kind::cpu).multiply_tile = &onednn_gemm::multiply_tile;
}

}  // namespace berth::detail
