// Reads a UTF-8 file, or a pipe, line by line.
#pragma once

#include <berth/io/detail/json.hpp>

#include <cstdio>
#include <memory>

namespace berth::detail {

inline constexpr std::size_t max_line_bytes = std::size_t{64} << 20;

class line_reader {
 public:
  BERTH_LAZY explicit line_reader(std::filesystem::path path)
      : path_(std::move(path)), file_(std::fopen(path_.c_str(), "rbe")) {
    require_call(file_ != nullptr, "open", path_);
    refill();
    refuse_lfs_pointer(path_, unread_);
    refuse_utf16(path_, unread_);
  }
  line_reader(const line_reader&) = delete;
  line_reader& operator=(const line_reader&) = delete;

  /// Lines end in LF, CR LF or CR. Throws as soon as one is past the limit.
  BERTH_LAZY bool next(std::string& line) {
    line.clear();
    ++number_;
    bool ended = false;
    while (!ended && (!unread_.empty() || refill())) {
      const std::string_view to_feed = unread_.substr(0, unread_.find('\n'));
      const std::string_view piece = to_feed.substr(0, to_feed.find('\r'));
      if (line.size() + piece.size() > max_line_bytes) {
        fail<file_error>(
            where(), ": the line is longer than ", format_bytes(max_line_bytes),
            ", which is the limit; write one JSON object a line, and split long sequences");
      }
      line += piece;
      unread_.remove_prefix(piece.size());
      const bool carriage_return = skip('\r');
      ended = skip('\n') || carriage_return;
    }
    if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);  // also where files were joined
    return ended || !line.empty();
  }

  /// The number of the last line that was read, from 1.
  std::size_t number() const { return number_; }
  std::string where() const { return text(path_, ", line ", number_); }

 private:
  struct closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  bool refill() {
    unread_ = {buffer_.data(), std::fread(buffer_.data(), 1, buffer_.size(), file_.get())};
    require_call(std::ferror(file_.get()) == 0, "read", path_);
    return !unread_.empty();
  }

  bool skip(char letter) {
    if ((unread_.empty() && !refill()) || unread_[0] != letter) return false;
    unread_.remove_prefix(1);
    return true;
  }

  std::filesystem::path path_;
  std::string buffer_ = std::string(1 << 14, '\0');
  std::unique_ptr<std::FILE, closer> file_;
  std::string_view unread_;
  std::size_t number_ = 0;
};

}  // namespace berth::detail
