// A trace's totals, and its Chrome trace file.
#pragma once

#include <berth/io/detail/file.hpp>
#include <berth/parallel/trace.hpp>

#include <charconv>

namespace berth {
namespace detail {

/// With a decimal point, whatever the locale.
inline std::string microseconds(double seconds) {
  std::array<char, 32> digits{};
  std::to_chars(digits.data(), &digits.back(), seconds * 1e6, std::chars_format::fixed, 6);
  return digits.data();
}

}  // namespace detail

BERTH_OUT_OF_LINE std::vector<device_share> trace::busy_shares() {
  settle();
  std::vector<device_share> shares = rows_;
  for (device_share& share : shares) share.busy = elapsed_ > 0 ? share.busy / elapsed_ : 0;
  return shares;
}

BERTH_OUT_OF_LINE void trace::save(const std::filesystem::path& path) {
  settle();
  detail::output_file file(path);
  file.write(
      "{\"traceEvents\":[\n{\"ph\":\"M\",\"pid\":0,\"name\":\"process_name\",\"args\":{\"name\":"
      "\"berth\"}}");
  for (std::size_t row = 0; row < rows_.size(); ++row) {
    file.write(detail::text(",\n", R"({"ph":"M","pid":0,"tid":)", row,
                            R"(,"name":"thread_name","args":{"name":")", rows_[row].device,
                            "\"}}"));
  }
  file.write(passes_ + "\n]}\n");
  file.commit();
}

BERTH_OUT_OF_LINE void trace::settle() {
  for (const auto& run : std::exchange(runs_, {})) {
    double first = std::numeric_limits<double>::max();
    double last = 0;
    for (const pass& each : run) {
      const double begin = each.begin->seconds();
      const double end = each.end->seconds();
      if (origin_ == 0) origin_ = begin;
      first = std::min(first, begin);
      last = std::max(last, end);
      auto row = std::find_if(rows_.begin(), rows_.end(), [&](const auto& known) {
        return known.device == each.place->name();
      });
      if (row == rows_.end()) row = rows_.insert(row, {each.place->name()});
      row->busy += end - begin;
      if (!keep_) continue;
      passes_ +=
          detail::text(",\n", R"({"ph":"X","pid":0,"tid":)", row - rows_.begin(), R"(,"name":")",
                       each.label, R"(","ts":)", detail::microseconds(begin - origin_),
                       R"(,"dur":)", detail::microseconds(end - begin), "}");
    }
    elapsed_ += std::max(0.0, last - first);
  }
}

}  // namespace berth
