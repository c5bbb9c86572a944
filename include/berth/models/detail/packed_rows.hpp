// A batch's tokens on the host.
#pragma once

#include <berth/io/dataset.hpp>

namespace berth::detail {

struct packed_image {
  image_place place;  ///< in the batch
  std::shared_ptr<const image> pixels;
};

struct packed_rows {
  std::vector<std::int32_t> ids, targets, positions;
  std::vector<i64> keys, lengths;
  i64 counted = 0;
  std::vector<packed_image> images;

  packed_rows(std::span<const token_row> rows, std::span<const u64> seeds);
};

/// `deal_rows` for things of these sizes.
std::vector<std::vector<std::size_t>> deal_sizes(std::span<const std::size_t> sizes,
                                                 std::size_t parts);

}  // namespace berth::detail
