// The exceptions that berth throws.
#pragma once

#include <berth/base/detail/config.hpp>
#include <berth/base/detail/require.hpp>

#include <array>
#include <cstdio>
#include <new>
#include <stdexcept>
#include <string>

namespace berth {

/// A broken precondition: a wrong shape, option or label.
struct BERTH_SHARED usage_error : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// A device that is missing or has failed.
struct BERTH_SHARED device_error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A file that is missing, damaged or of a kind that berth does not read.
struct BERTH_SHARED file_error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A device has no room for a tensor. The device stays usable.
class BERTH_SHARED out_of_memory : public std::bad_alloc {
 public:
  // NOLINTNEXTLINE(bugprone-throw-keyword-missing): it only holds the text
  explicit out_of_memory(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // copies without throwing
};

/// A size as people read it, such as "1.5 GiB".
inline std::string format_bytes(std::size_t bytes) {
  if (bytes < 1024) return std::to_string(bytes) + " B";
  const std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024; ++unit) amount /= 1024;
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), "%.1f %s", amount, units[unit]);
  return digits.data();
}

namespace detail {

/// A model's outputs or weights are NaN or infinite. In a job, all ranks throw it at the same step.
struct BERTH_SHARED not_finite : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace detail
}  // namespace berth
