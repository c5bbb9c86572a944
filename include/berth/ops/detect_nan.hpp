// Anomaly detection: finds the first operation that gives a NaN.
#pragma once

#include <berth/tensor/tensor.hpp>

namespace berth {

namespace detail {
BERTH_LAZY void throw_on_nan(const char* operation, const array& x, bool backward);
}

/// While one exists, the first of this thread's operations that gives a NaN, forward or backward,
/// throws a `std::runtime_error` with its name and its device. Every operation then waits.
class [[nodiscard]] detect_nan {
 public:
  BERTH_LAZY explicit detect_nan(bool on = true)
      : scope_(detail::nan_hook(),
               on ? +[](const char* operation, const detail::array& x,
                        bool backward) { detail::throw_on_nan(operation, x, backward); }
                  : nullptr) {}

 private:
  detail::scoped_value<detail::result_check> scope_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/detect_nan.inl>
#endif
