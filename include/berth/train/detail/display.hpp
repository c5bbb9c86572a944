// The observer that shows progress on the terminal.
#pragma once

#include <berth/train/detail/job_state.hpp>

#include <sys/ioctl.h>
#include <unistd.h>

#include <iomanip>
#include <numeric>
#include <sstream>

namespace berth::detail {

inline std::string fixed(double value, int digits) {
  std::ostringstream out;
  out << std::fixed << std::setprecision(digits) << value;
  return out.str();
}

/// A bar that redraws itself on a terminal, and one line per step anywhere else.
class progress_display final : public training_observer {
 public:
  /// The job must have an output.
  explicit progress_display(const job_state& job) : job_(job), output_(job.output()) {}
  ~progress_display() override { job_.say(); }

  void on_start(const task_traits& task, i64 done, i64 total) override {
    measure_ = task.measure;
    first_ = done + 1;
    total_ = total;
    start_ = std::chrono::steady_clock::now();
  }

  void on_step(const step_report& report) override {
    if (job_.options.on_step) return;
    const auto found = std::ranges::find(report.metrics, measure_, &metric::name);
    show(found == report.metrics.end() ? report.result.loss : found->mean(), report.tokens);
  }

  void on_evaluation(i64 step, const metric_list& metrics) override {
    std::string others;
    for (const metric& each : metrics) {
      if (each.name != measure_) others += text(", ", each.name, " ", fixed(each.mean(), 4));
    }
    job_.say("evaluation ", measure_, job_.options.only_evaluate ? "" : text(" after step ", step),
             ": ", fixed(mean_of(metrics, measure_), 4), others, "\n");
  }

  void on_end() override { draw_curve(); }

 private:
  void show(double value, i64 tokens) {
    // A step whose measure is not finite keeps the curve level.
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
    for (std::size_t i = 0; i < job_.places.size(); ++i)
      line << (i == 0 ? " " : ", ") << format_bytes(job_.places[i]->memory().peak);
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
    job_.progress_line_open = true;
  }

  /// Plots the measure. Each column is the mean of its steps.
  void draw_curve() {
    job_.say();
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

  static std::size_t terminal_width() {
    winsize size{};
    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col : 100;
  }

  const job_state& job_;
  std::ostream* output_;
  std::string measure_;
  std::int64_t first_ = 1, total_ = 0, tokens_ = 0;
  std::vector<double> values_;
  std::chrono::steady_clock::time_point start_;
  bool terminal_ = output_ == &std::cout && isatty(STDOUT_FILENO) != 0;
};

}  // namespace berth::detail
