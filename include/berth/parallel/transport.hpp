// The options of collectives and communicators, and ending a job.
#pragma once

#include <berth/base/launcher.hpp>
#include <berth/parallel/detail/connection.hpp>

namespace berth {

/// How `all_reduce` combines the ranks' values.
enum class collective_op : std::uint8_t { sum, max, min };

/// How a communicator finds the other ranks.
struct rank_options {
  /// Seconds that start-up, and each collective, may wait for the other ranks. After that the
  /// process ends with a message. By default `BERTH_DEADLINE`, or 600.
  double deadline = detail::default_deadline();
  /// Lets ranks share a GPU, slowly, for tests. By default `BERTH_ALLOW_SHARED_CARDS`.
  bool allow_shared_cards = detail::environment_number("BERTH_ALLOW_SHARED_CARDS", 0) != 0;
};

/// Call this after reporting an error that the other ranks may not have met. It ends this process
/// with status 1, and with it the job. With a single rank it returns.
BERTH_LAZY void abandon_ranks() noexcept;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/transport.inl>
#endif
