// What the public headers of io/ name, and the rest of the library shares with them.
#pragma once

#include <berth/base/detail/config.hpp>

namespace berth::detail {

/// About so many elements of a plain weight are in memory while it is quantized.
inline constexpr i64 quantized_piece = 1 << 20;

struct checkpoint_state;
struct stored_tensor;
struct tensor_file;

}  // namespace berth::detail
