// The rendezvous client: connects to its own job's rank 0, and waits for all ranks' data.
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

  /// All-gathers `mine`. Retries until the deadline, which ends the process.
  BERTH_LAZY std::string gather(std::string_view mine) {
    while (true) {
      if (auto all = try_gather(mine)) return *std::move(all);
      if (limit_.expired()) {
        end_rank(rank_, "rank 0 did not answer at ", point_, " (", last_failure_, "; this job is ",
                 point_.job, ") ", limit_);
      }
      // Back off from 10 ms to 1 s.
      std::this_thread::sleep_for(
          std::chrono::duration<double>(std::clamp(limit_.elapsed() / 8, 0.01, 1.0)));
    }
  }

  /// One attempt. Returns nothing if this job's rank 0 is not there, or disconnects.
  BERTH_LAZY std::optional<std::string> try_gather(std::string_view mine) {
    auto channel = connect_to_server();
    if (!channel) return {};
    channel->send(message_kind::arrival, text(point_.job, "\n", rank_, "\n", mine));
    while (channel->open()) {
      if (limit_.expired()) end_rank(rank_, "rank 0 is waiting too, but not all came ", limit_);
      await_channels({&*channel});
      auto message = channel->receive();
      if (!message) continue;
      if (message->kind == message_kind::result) return std::move(message->body);
      if (message->kind == message_kind::overdue)
        end_rank(rank_, "rank 0 has given up: ", message->body);
      fail<device_error>("communicator: ", message->body);
    }
    last_failure_ = "it was there, and has gone";
    return {};
  }

 private:
  static constexpr std::size_t max_message_bytes = std::size_t{1} << 28;
  /// Rank 0 greets at once. A firewall, or a server that expects a request first, never does.
  static constexpr double seconds_for_greeting = 2;

  /// Connects to all of the host's addresses and ports in parallel.
  BERTH_LAZY std::optional<rendezvous_channel> connect_to_server() {
    const host_addresses addresses = look_up();
    last_failure_ = addresses.problem;
    std::vector<rendezvous_channel> channels;
    for (const int port : point_.ports) {
      for (const socket_address& address : addresses.all)
        channels.push_back(rendezvous_channel::call(address.with_port(port), max_message_bytes));
    }
    std::string other_job;
    for (const countdown timeout(seconds_for_greeting); !timeout.expired();) {
      std::vector<rendezvous_channel*> pending;
      for (rendezvous_channel& channel : channels) {
        if (channel.open()) pending.push_back(&channel);
      }
      if (pending.empty()) break;
      await_channels(pending);
      for (rendezvous_channel* channel : pending) {
        const auto message = channel->receive();
        if (!message) continue;
        if (message->kind == message_kind::greeting && message->body == point_.job)
          return std::move(*channel);
        other_job = text("another job is there: ", printable(message->body));
        channel->close(other_job);
      }
    }
    if (!channels.empty())
      last_failure_ = channels[0].open() ? "there is no reply" : channels[0].problem();
    if (!other_job.empty()) last_failure_ = other_job;
    return {};
  }

  /// A DNS lookup cannot be interrupted, hence the watchdog. A name may appear only once its host
  /// is up.
  host_addresses look_up() const {
    const watchdog slow([this] {
      if (limit_.expired()) end_rank(rank_, point_.host, " could not be looked up ", limit_);
    });
    return look_up_host(point_.host);
  }

  rendezvous_address point_;
  int rank_;
  countdown limit_;
  std::string last_failure_;  ///< why the latest attempt failed
};

}  // namespace berth::detail
