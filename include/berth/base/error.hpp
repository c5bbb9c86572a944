// The exceptions that berth throws, and the helpers that word them.
#pragma once

#include <berth/base/detail/config.hpp>

#include <array>
#include <cstdio>
#include <initializer_list>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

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

namespace detail {

/// A piece of a message. It is worded only if the message is, so a passing check costs nothing.
class word {
 public:
  template <class T>
  word(const T& value) : value_(&value), append_(&append<T>) {}
  word(const char* value) : value_(value), append_(&append_literal) {}

  void append_to(std::string& out) const { append_(out, value_); }

 private:
  static void append_literal(std::string& out, const void* value) {
    out += static_cast<const char*>(value);
  }

  template <class T>
  static void append(std::string& out, const void* erased) {
    const T& value = *static_cast<const T*>(erased);
    if constexpr (std::is_floating_point_v<T>) {
      std::array<char, 32> digits{};
      std::snprintf(digits.data(), digits.size(), "%g", static_cast<double>(value));
      out += digits.data();
    } else if constexpr (std::is_integral_v<T>) {
      out += std::to_string(value);
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      out += std::string_view(value);
    } else if constexpr (requires { value.native(); }) {
      out += value.native();
    } else {
      out += to_string(value);
    }
  }

  const void* value_;
  void (*append_)(std::string&, const void*);
};

[[gnu::noinline]] inline std::string join(std::initializer_list<word> words) {
  std::string out;
  for (const word& piece : words) piece.append_to(out);
  return out;
}

template <class Error>
[[noreturn, gnu::cold, gnu::noinline]] void throw_joined(std::initializer_list<word> words) {
  throw Error(join(words));
}

template <class... Words>
std::string text(const Words&... words) {
  return join({word(words)...});
}

template <class Error = usage_error, class... Words>
[[noreturn]] void fail(const Words&... words) {
  throw_joined<Error>({word(words)...});
}

template <class Error = usage_error, class... Words>
void require(bool condition, const Words&... words) {
  if (!condition) fail<Error>(words...);
}

}  // namespace detail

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

}  // namespace berth
