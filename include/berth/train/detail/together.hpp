// Making one rank's failure that of all.
#pragma once

#include <berth/base/error.hpp>
#include <berth/train/detail/job_task.hpp>
#include <berth/train/detail/ranks.hpp>
#include <berth/train/detail/stop_signals.hpp>

namespace berth::detail {

/// The signal that any rank has had, or 0. All ranks call this. Waits.
inline int agreed_signal(device& place) {
  return static_cast<int>(
      combined_over_ranks(place, {stop_signals::received()}, collective_op::max)[0]);
}

/// All ranks call this, and `work` has no collective. If it throws on any rank, all throw the
/// message of the first such rank, as `not_finite` or as `failed_together`. Waits.
inline void fail_together(device& place, const std::function<void()>& work) {
  const rank_group ranks = ranks_of(place);
  if (ranks.size() == 1) return work();
  std::string message;
  bool diverged = false;
  try {
    work();
  } catch (const std::exception& error) {
    diverged = dynamic_cast<const not_finite*>(&error) != nullptr;
    message = text("rank ", ranks.rank(), ": ", error.what());
  }
  const i64 own = message.empty() ? ranks.size() : ranks.rank();
  const i64 first = combined_over_ranks(place, {own}, collective_op::min)[0];
  if (first == ranks.size()) return;

  constexpr std::size_t longest = 2000;
  std::vector<i64> letters(longest + 1);
  if (first == own) {
    message.resize(longest);
    std::ranges::copy(message, letters.begin());
    letters.back() = diverged ? 1 : 0;
  }
  letters = combined_over_ranks(place, letters, collective_op::sum);
  message.clear();
  for (std::size_t i = 0; i < longest && letters[i] != 0; ++i)
    message += static_cast<char>(letters[i]);
  if (letters.back() != 0) throw not_finite(message);
  throw failed_together(message);
}

}  // namespace berth::detail
