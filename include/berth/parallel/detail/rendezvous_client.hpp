// How a rank finds its own job's rank 0, and waits there for the others.
#pragma once

#include <berth/parallel/detail/rendezvous.hpp>
#include <berth/parallel/detail/rendezvous_channel.hpp>
#include <berth/parallel/detail/watchdog.hpp>

#include <algorithm>

namespace berth::detail {

class rendezvous_client {
 public:
  rendezvous_client(rendezvous_address point, int rank, const countdown& limit)
      : point_(std::move(point)), rank_(rank), limit_(limit) {}

  /// Every rank's bytes, in order. Calls again and again until the deadline, which ends the
  /// process.
  std::string attend(std::string_view mine) {
    while (true) {
      if (auto all = visit(mine)) return *std::move(all);
      if (limit_.expired()) {
        end_rank(rank_, "rank 0 did not answer at ", point_, " (", obstacle_, "; this job is ",
                 point_.job, ") ", limit_);
      }
      // Soon while a job is starting, and then once a second.
      std::this_thread::sleep_for(
          std::chrono::duration<double>(std::clamp(limit_.elapsed() / 8, 0.01, 1.0)));
    }
  }

  /// One attempt. It gives nothing if this job's rank 0 is not there, or goes away.
  std::optional<std::string> visit(std::string_view mine) {
    auto line = find_first_rank();
    if (!line) return {};
    line->send(note_kind::arrival, text(point_.job, "\n", rank_, "\n", mine));
    while (line->open()) {
      if (limit_.expired()) end_rank(rank_, "rank 0 is waiting too, but not all came ", limit_);
      await_lines({&*line});
      auto note = line->receive();
      if (!note) continue;
      if (note->kind == note_kind::result) return std::move(note->body);
      if (note->kind == note_kind::overdue) end_rank(rank_, "rank 0 has given up: ", note->body);
      fail<device_error>("communicator: ", note->body);
    }
    obstacle_ = "it was there, and has gone";
    return {};
  }

 private:
  static constexpr std::size_t longest_note = std::size_t{1} << 28;
  /// Rank 0 greets at once. A firewall, or a server that waits to be spoken to, never does.
  static constexpr double seconds_for_greeting = 2;

  /// Calls all of the host's addresses and ports side by side.
  std::optional<rendezvous_channel> find_first_rank() {
    const host_addresses addresses = look_up();
    obstacle_ = addresses.problem;
    std::vector<rendezvous_channel> lines;
    for (const int port : point_.ports) {
      for (const socket_address& address : addresses.all)
        lines.push_back(rendezvous_channel::call(address.with_port(port), longest_note));
    }
    std::string other_job;
    for (const countdown patience(seconds_for_greeting); !patience.expired();) {
      std::vector<rendezvous_channel*> pending;
      for (rendezvous_channel& line : lines) {
        if (line.open()) pending.push_back(&line);
      }
      if (pending.empty()) break;
      await_lines(pending);
      for (rendezvous_channel* line : pending) {
        const auto note = line->receive();
        if (!note) continue;
        if (note->kind == note_kind::greeting && note->body == point_.job) return std::move(*line);
        other_job = text("another job is there: ", printable(note->body));
        line->close(other_job);
      }
    }
    if (!lines.empty()) obstacle_ = lines[0].open() ? "there is no reply" : lines[0].problem();
    if (!other_job.empty()) obstacle_ = other_job;
    return {};
  }

  /// The name service cannot be interrupted. A name may also appear only when its host has started.
  host_addresses look_up() const {
    const watchdog slow([this] {
      if (limit_.expired()) end_rank(rank_, point_.host, " could not be looked up ", limit_);
    });
    return look_up_host(point_.host);
  }

  rendezvous_address point_;
  int rank_;
  countdown limit_;
  std::string obstacle_;  ///< what the latest attempt met
};

}  // namespace berth::detail
