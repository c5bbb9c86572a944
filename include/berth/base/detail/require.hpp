// Formatting and throwing errors. Include berth/base/error.hpp, which has the exception types.
#pragma once

#include <berth/base/detail/operand_devices.hpp>

#include <array>
#include <cstdio>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

namespace berth {

struct BERTH_SHARED usage_error;

namespace detail {

/// A message argument. It is formatted only on failure, so a check that passes costs nothing.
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
  operand_devices::clear();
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
}  // namespace berth
