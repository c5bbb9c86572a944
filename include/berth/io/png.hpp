// PNG files, by libpng. Only a program that includes this needs that library: link berth::png.
#pragma once

#include <berth/io/detail/png_file.hpp>

namespace berth {

/// Reads any PNG file as 8-bit RGB, with white behind what is transparent. As in Pillow, colour
/// profiles have no effect. A file of more than `max_image_pixels` is refused by its header.
inline constexpr image_reader png_files{
    [](const std::filesystem::path& path) { return detail::png_file(path).size(); },
    [](const std::filesystem::path& path) { return detail::png_file(path).read(); }};

}  // namespace berth
