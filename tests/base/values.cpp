// The 16-bit types, shapes and the wording of messages.
#include <berth/base/half.hpp>
#include <berth/base/shape.hpp>

#include <bit>
#include <limits>

#include "support/test.hpp"

using namespace berth;
using namespace testing;

namespace {

/// Checks every value of a type with `fraction` stored bits against IEEE 754's definition, and the
/// rounding at and on both sides of every midpoint. Returns the number of wrong results.
template <class Half>
int wrong_conversions(int fraction) {
  const int infinite = 0x7FFF >> fraction << fraction;
  const int bias = (infinite >> fraction) / 2;
  const auto defined = [&](int bits) {
    const int exponent = bits >> fraction;
    const int digits = (bits & ((1 << fraction) - 1)) + (exponent > 0 ? 1 << fraction : 0);
    return std::ldexp(digits, std::max(exponent, 1) - bias - fraction);
  };
  constexpr float infinity = std::numeric_limits<float>::infinity();
  int wrong = 0;
  for (const int sign : {0, 0x8000}) {
    const auto widened = [&](int bits) -> float {
      return std::bit_cast<Half>(static_cast<std::uint16_t>(sign | bits));
    };
    const auto with_sign = [&](float size) { return sign != 0 ? -size : size; };
    const auto expect = [&](float size, int bits) {
      wrong += Half(with_sign(size)).bits != (sign | bits);
    };
    for (int bits = 0; bits < infinite; ++bits) {
      const auto value = static_cast<float>(defined(bits));
      const auto middle = static_cast<float>((defined(bits) + defined(bits + 1)) / 2);
      wrong += std::bit_cast<int>(widened(bits)) != std::bit_cast<int>(with_sign(value));
      expect(value, bits);
      expect(std::nextafter(middle, 0.0F), bits);
      expect(middle, bits + bits % 2);
      expect(std::nextafter(middle, infinity), bits + 1);
    }
    wrong += widened(infinite) != with_sign(infinity);
    expect(infinity, infinite);
    expect(std::numeric_limits<float>::max(), infinite);
    for (int bits = infinite + 1; bits < 0x8000; ++bits) wrong += !std::isnan(widened(bits));
    for (const int nan : {0x7F800001, 0x7FC00000, 0x7FFFFFFF})
      wrong += !std::isnan(static_cast<float>(Half(with_sign(std::bit_cast<float>(nan)))));
  }
  return wrong;
}

}  // namespace

TEST_CASE("every f16 converts exactly, and floats round to the nearest even one") {
  CHECK(wrong_conversions<f16>(10) == 0);
}

TEST_CASE("every bf16 converts exactly, and floats round to the nearest even one") {
  CHECK(wrong_conversions<bf16>(7) == 0);
}

TEST_CASE("a shape counts in 64 bits, and refuses what would overflow") {
  CHECK(shape{}.elements() == 1);
  CHECK(shape{1 << 20, 1 << 20}.elements() == std::int64_t{1} << 40);
  CHECK(shape{4, 0, 2}.elements() == 0);
  CHECK(shape{4, 3, 2}[-1] == 2);
  check_mentions(message_of<usage_error>([] { shape{INT64_MAX, 2}.elements(); }), {"too many"});
  check_mentions(message_of<usage_error>([] { shape{4, 3}[2]; }), {"[4, 3]", "no axis 2"});
  check_mentions(message_of<usage_error>([] { shape{1, 1, 1, 1, 1, 1}.push_back(1); }), {"6 axes"});
}

TEST_CASE("sizes are worded as people read them") {
  CHECK(format_bytes(1023) == "1023 B");
  CHECK(format_bytes(std::size_t{3} << 29) == "1.5 GiB");
  CHECK(format_bytes(SIZE_MAX) == "16.0 EiB");
}
