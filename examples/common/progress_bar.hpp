// A one-line bar on standard error, for loads that take a while.
#pragma once

#include <berth/base/error.hpp>

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <string>
#include <utility>

namespace examples {

/// Draws only on a terminal, and erases itself, so that logs and error messages stay clean.
class progress_bar {
 public:
  explicit progress_bar(std::string label) : label_(std::move(label)) {}
  progress_bar(const progress_bar&) = delete;
  progress_bar& operator=(const progress_bar&) = delete;
  ~progress_bar() { erase(); }

  /// For `load_options::progress`. The bar must outlive the loading.
  auto callback() {
    return [this](std::size_t done, std::size_t total) { show(done, total); };
  }

  void show(std::size_t done, std::size_t total) {
    if (done >= total) return erase();
    const auto now = std::chrono::steady_clock::now();
    if (!terminal_ || (drawn_ && now - last_ < std::chrono::milliseconds(100))) return;
    constexpr std::size_t width = 30;
    std::string bar(done * width / total, '#');
    bar.resize(width, '.');
    std::fprintf(stderr, "\r%s [%s] %s of %s\033[K", label_.c_str(), bar.c_str(),
                 berth::format_bytes(done).c_str(), berth::format_bytes(total).c_str());
    drawn_ = true;
    last_ = now;
  }

  /// Call it before printing, if the load may have ended short of the total.
  void erase() {
    if (std::exchange(drawn_, false)) std::fputs("\r\033[K", stderr);
  }

 private:
  std::string label_;
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  bool drawn_ = false;
  std::chrono::steady_clock::time_point last_;
};

}  // namespace examples
