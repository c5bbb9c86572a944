// What the person at the terminal sees while a model trains.
#pragma once

#include <berth/base/error.hpp>

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <sstream>
#include <utility>
#include <vector>

namespace berth::detail {

inline std::string fixed(double value, int digits) {
  std::ostringstream out;
  out << std::fixed << std::setprecision(digits) << value;
  return out.str();
}

/// A bar that redraws itself on a terminal, and a plain line a step anywhere else.
class step_display {
 public:
  /// Without an `output`, it shows nothing. `measure` names the value of a step.
  step_display(std::ostream* output, std::string measure, std::int64_t done, std::int64_t total)
      : output_(output), measure_(std::move(measure)), first_(done + 1), total_(total) {}
  step_display(const step_display&) = delete;
  step_display& operator=(const step_display&) = delete;
  ~step_display() { end_line(); }

  /// `tokens` are all that the step read, and `peaks` each device's most bytes.
  void show(double value, std::int64_t tokens, const std::vector<std::size_t>& peaks) {
    if (output_ == nullptr) return;
    // A step without a value, as when no completion has a reward, keeps the curve level.
    values_.push_back(std::isfinite(value) ? value : (values_.empty() ? 0 : values_.back()));
    tokens_ += tokens;
    const std::int64_t step = first_ + std::ssize(values_) - 1;
    const double seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    const auto left = std::llround(seconds / static_cast<double>(values_.size()) *
                                   static_cast<double>(total_ - step));
    std::ostringstream line;
    line << "step " << step << '/' << total_ << "  " << measure_ << ' ' << fixed(value, 4) << "  "
         << fixed(static_cast<double>(tokens_) / seconds, 0) << " tokens/s  " << left / 3600 << ':'
         << std::setfill('0') << std::setw(2) << left / 60 % 60 << ':' << std::setw(2) << left % 60
         << " left  peak";
    for (std::size_t i = 0; i < peaks.size(); ++i)
      line << (i == 0 ? " " : ", ") << format_bytes(peaks[i]);
    if (!terminal_) {
      *output_ << line.str() << '\n' << std::flush;
      return;
    }
    // A line that wraps cannot be redrawn, so the bar gets what the figures leave.
    const std::size_t columns = terminal_width() - 1;
    const std::size_t width =
        std::min<std::size_t>(24, columns - std::min(columns, line.str().size() + 3));
    std::string bar(width * static_cast<std::size_t>(step) / static_cast<std::size_t>(total_), '#');
    bar.resize(width, '.');
    *output_ << '\r' << ((width < 4 ? "" : "[" + bar + "] ") + line.str()).substr(0, columns)
             << "\033[K" << std::flush;
    open_line_ = true;
  }

  /// Call it before printing anything else.
  void end_line() {
    if (std::exchange(open_line_, false)) *output_ << '\n';
  }

  /// The values so far, each column the mean of its steps.
  void draw_curve() {
    end_line();
    if (values_.size() < 2) return;
    constexpr int height = 10;
    const std::size_t steps = values_.size();
    const std::size_t width = std::min<std::size_t>(60, 4 * steps);
    std::vector<double> means;
    for (std::size_t column = 0; column < width; ++column) {
      const std::size_t from = column * steps / width;
      const std::size_t to = std::max(from + 1, (column + 1) * steps / width);
      means.push_back(std::accumulate(values_.data() + from, values_.data() + to, 0.0) /
                      static_cast<double>(to - from));
    }
    const double low = *std::min_element(means.begin(), means.end());
    const double rise =
        std::max(*std::max_element(means.begin(), means.end()) - low, 1e-9) / (height - 1);
    *output_ << '\n' << std::setw(8) << measure_ << '\n';
    for (int row = height - 1; row >= 0; --row) {
      std::string line;
      for (const double mean : means) line += std::lround((mean - low) / rise) == row ? '*' : ' ';
      *output_ << std::setw(8) << (row % 3 == 0 ? fixed(low + row * rise, 3) : "") << " |"
               << line.substr(0, line.rfind('*') + 1) << '\n';
    }
    const std::string first = std::to_string(first_);
    *output_ << "         +" << std::string(width, '-') << "\n    step  " << first << ' '
             << std::setw(static_cast<int>(width) - static_cast<int>(first.size()) - 1)
             << first_ + std::ssize(values_) - 1 << "\n\n";
  }

 private:
  static std::size_t terminal_width() {
    winsize size{};
    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col : 100;
  }

  std::ostream* output_;
  std::string measure_;
  std::int64_t first_, total_, tokens_ = 0;
  std::vector<double> values_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool terminal_ = output_ == &std::cout && isatty(STDOUT_FILENO) != 0;
  bool open_line_ = false;
};

}  // namespace berth::detail
