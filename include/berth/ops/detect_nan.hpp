// Anomaly detection: finds the first operation that gives a NaN.
#pragma once

#include <berth/tensor/tensor.hpp>

namespace berth {

/// While one exists, the first of this thread's operations that gives a NaN, forward or backward,
/// throws a `std::runtime_error` with its name and its device. Every operation then waits.
class [[nodiscard]] detect_nan {
 public:
  BERTH_LAZY explicit detect_nan(bool on = true)
      : scope_(detail::nan_hook(), on ? +[](const char* operation, const detail::array& x,
                                            bool backward) { check(operation, x, backward); }
                                      : nullptr) {}

 private:
  BERTH_LAZY static void check(const char* operation, const detail::array& x, bool backward);

  detail::scoped_value<detail::result_check> scope_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/detect_nan.inl>
#endif
