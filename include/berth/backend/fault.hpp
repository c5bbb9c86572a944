// How a kernel reports bad input without the host waiting for it.
#pragma once

#include <berth/base/error.hpp>

#include <string>

namespace berth::detail {

/// One record a device, in memory that both host and device can reach. The first fault stays until
/// the host takes it at its next wait. Only one thread of one kernel writes at a time.
struct fault {
  /// A host string in which {0}, {1} and {2} stand for the values. Kernels only pass it on.
  const char* pattern = nullptr;
  const char* operation = nullptr;
  i64 values[3] = {};
  int raised = 0;

  BERTH_HOST_DEVICE void raise(const char* in, const char* message, i64 first = 0, i64 second = 0,
                               i64 third = 0) {
#ifdef __CUDA_ARCH__
    if (*static_cast<volatile int*>(&raised) != 0) return;
#else
    if (__atomic_load_n(&raised, __ATOMIC_ACQUIRE) != 0) return;
#endif
    operation = in;
    pattern = message;
    values[0] = first;
    values[1] = second;
    values[2] = third;
#ifdef __CUDA_ARCH__
    __threadfence_system();
    *static_cast<volatile int*>(&raised) = 1;
#else
    __atomic_store_n(&raised, 1, __ATOMIC_RELEASE);
#endif
  }

  /// The message, or nothing. Clears the record.
  std::string take() {
    if (__atomic_load_n(&raised, __ATOMIC_ACQUIRE) == 0) return {};
    std::string message = text(operation, ": ", pattern);
    for (int i = 0; i < 3; ++i) {
      const auto at = message.find(text("{", i, "}"));
      if (at != std::string::npos) message.replace(at, 3, text(values[i]));
    }
    __atomic_store_n(&raised, 0, __ATOMIC_RELEASE);
    return message;
  }
};

}  // namespace berth::detail
