// One PNG file under libpng. Its simplified interface would apply gamma, which Pillow does not.
#pragma once

#include <berth/io/detail/file.hpp>
#include <berth/io/image.hpp>

#include <png.h>

#include <csetjmp>

namespace berth::detail {

class png_file {
 public:
  /// Reads the header.
  explicit png_file(const std::filesystem::path& path) : file_(path) {
    state_.png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error,
                                        [](png_structp, png_const_charp) {});
    state_.info = png_create_info_struct(state_.png);
    if (state_.info == nullptr) throw std::bad_alloc();
    png_set_read_fn(state_.png, this, on_read);
    guarded([&] {
      // Skips all chunks but the pixels' own. Compressed text can inflate a thousandfold.
      png_set_keep_unknown_chunks(state_.png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_read_info(state_.png, state_.info);
    });
    size_ = {png_get_image_height(state_.png, state_.info),
             png_get_image_width(state_.png, state_.info)};
    require_of(path, size_.height * size_.width <= max_image_pixels, "the image has ", size_.width,
               " x ", size_.height, " pixels; the limit is ", max_image_pixels);
  }

  image_size size() const { return size_; }

  image read() {
    const auto width = static_cast<std::size_t>(size_.width);
    std::vector<png_bytep> rows(static_cast<std::size_t>(size_.height));
    std::vector<std::uint8_t> bytes(4 * width * rows.size());
    for (std::size_t y = 0; y < rows.size(); ++y) rows[y] = &bytes[4 * width * y];
    guarded([&] {
      png_set_expand(state_.png);
      png_set_strip_16(state_.png);
      png_set_gray_to_rgb(state_.png);
      png_set_add_alpha(state_.png, 255, PNG_FILLER_AFTER);
      png_set_interlace_handling(state_.png);
      png_read_update_info(state_.png, state_.info);
      png_read_image(state_.png, rows.data());
      png_read_end(state_.png, nullptr);
    });
    image out{size_, std::vector<std::uint8_t>(bytes.size() / 4 * 3)};
    for (std::size_t pixel = 0; pixel < bytes.size() / 4; ++pixel) {
      const int alpha = bytes[4 * pixel + 3];
      for (std::size_t c = 0; c < 3; ++c) {
        const int darkness = ((255 - bytes[4 * pixel + c]) * alpha + 127) / 255;
        out.rgb[3 * pixel + c] = static_cast<std::uint8_t>(255 - darkness);
      }
    }
    return out;
  }

 private:
  struct library_state {
    library_state() = default;
    library_state(const library_state&) = delete;
    library_state& operator=(const library_state&) = delete;
    ~library_state() { png_destroy_read_struct(&png, &info, nullptr); }

    png_structp png = nullptr;
    png_infop info = nullptr;
  };

  /// libpng reports errors by longjmp, so `calls` must have no locals with destructors.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (setjmp(png_jmpbuf(state_.png)) == 0) return calls();  // NOLINT(*-avoid-setjmp-longjmp)
    if (read_error_) std::rethrow_exception(read_error_);
    fail<file_error>(file_.path(), ": this is no PNG file, or a damaged one: ", error_message_);
  }

  static void on_error(png_structp png, png_const_charp message) {
    static_cast<png_file*>(png_get_error_ptr(png))->error_message_ = message;
    png_longjmp(png, 1);
  }

  static void on_read(png_structp png, png_bytep to, std::size_t bytes) {
    png_file& self = *static_cast<png_file*>(png_get_io_ptr(png));
    if (bytes > self.file_.size() - self.offset_) png_error(png, "it ends too early");
    try {
      self.file_.read(to, std::exchange(self.offset_, self.offset_ + bytes), bytes);
    } catch (...) {
      self.read_error_ = std::current_exception();
    }
    if (self.read_error_) png_error(png, "");
  }

  input_file file_;
  std::size_t offset_ = 0;
  std::string error_message_;
  std::exception_ptr read_error_;
  library_state state_;
  image_size size_;
};

}  // namespace berth::detail
