// Collectives on host values, and errors that reach every rank.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/parallel/detail/rank_shards.hpp>

namespace berth::detail {

/// All-reduce of host integers. Waits, unless there is only one rank.
inline std::vector<i64> combined_over_ranks(device& place, std::vector<i64> values,
                                            collective_op op) {
  const rank_group ranks = ranks_of(place);
  if (ranks.size() == 1) return values;
  const array mine = upload(place, dtype::i64, {values.size()}, values.data());
  download(values.data(), ranks.run({.kind = collective_kind::all_reduce, .op = op}, mine));
  return values;
}

/// An error that every rank throws at the same point, so all can join in saving a checkpoint.
struct BERTH_SHARED failed_together : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Calls `work`, which must run no collective. If it throws on any rank, every rank throws the
/// lowest such rank's message, as `not_finite` or `failed_together`. Collective; waits.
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
