// The kinds of reduction.
#pragma once

#include <cstdint>

namespace berth::detail {

enum class reducer : std::uint8_t { sum, minimum, maximum };

}  // namespace berth::detail
