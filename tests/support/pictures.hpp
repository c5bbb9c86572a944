// PNG files for tests, written by libpng.
#pragma once

#include <png.h>

#include "test.hpp"

namespace testing {

/// `format` is one of libpng's PNG_FORMAT_*. The bytes repeat `pattern`.
inline void write_png(const std::filesystem::path& path, unsigned width, unsigned height,
                      unsigned format = PNG_FORMAT_RGB,
                      const std::vector<std::uint8_t>& pattern = {10, 200, 30, 90, 255}) {
  png_image file{};
  file.version = PNG_IMAGE_VERSION;
  file.width = width;
  file.height = height;
  file.format = format;
  file.flags = PNG_IMAGE_FLAG_FAST;
  std::vector<std::uint8_t> bytes(std::size_t{width} * height * PNG_IMAGE_PIXEL_SIZE(format));
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = pattern[i % pattern.size()];
  REQUIRE(png_image_write_to_file(&file, path.c_str(), 0, bytes.data(), 0, nullptr) != 0);
}

}  // namespace testing
