// Images, and their positions in a sequence.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace berth {

/// The most pixels that an image may have, such as 4096 by 4096.
inline constexpr std::int64_t max_image_pixels = 1 << 24;

struct image_size {
  std::int64_t height = 0, width = 0;

  bool operator==(const image_size&) const = default;
};

struct image {
  image_size size;
  std::vector<std::uint8_t> rgb;  ///< [height, width, 3]
};

/// A file format. io/png.hpp has `png_files`. Both functions throw a `file_error`.
struct image_reader {
  image_size (*size)(const std::filesystem::path&);  ///< reads only the header
  image (*read)(const std::filesystem::path&);
};

/// How a model takes images. Each token stands for a square of pixels.
struct image_settings {
  std::int64_t token = 0;                     ///< the id of the placeholder token
  std::optional<std::int64_t> video_token{};  ///< is refused
  std::int64_t side = 1;                      ///< of a token's square
  /// The model gets (value / 255 - mean) / deviation of each channel.
  std::array<float, 3> mean{0, 0, 0}, deviation{1, 1, 1};
  /// Patches per image token in the vision encoder. Only the planner's estimates use it.
  std::int64_t patches = 1;
};

/// The consecutive placeholder tokens of an image, in row-major order.
struct image_place {
  std::int64_t first_token = 0;
  std::int64_t rows = 0, columns = 0;

  std::int64_t tokens() const { return rows * columns; }
  std::int64_t end() const { return first_token + tokens(); }
};

/// An image of a `token_row`. Its pixels are in memory only while they are needed.
struct row_image {
  image_place place;
  std::function<std::shared_ptr<const image>()> load;  ///< may be called on another thread
  std::string name{};  ///< stands for the pixels in the data set's fingerprint
  std::string file{};  ///< that `load` reads, if any
};

}  // namespace berth
