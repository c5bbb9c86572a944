// The rendezvous server: rank 0 accepts the other ranks of its job, and nobody else.
#pragma once

#include <berth/parallel/detail/rendezvous_client.hpp>

namespace berth::detail {

class rendezvous_server {
 public:
  /// Listens on the first free port of the address.
  BERTH_LAZY rendezvous_server(rendezvous_address point, int ranks, const countdown& limit)
      : point_(std::move(point)), limit_(limit), slots_(static_cast<std::size_t>(ranks)) {
    rendezvous_address taken{.host = loopback_host, .ports = {}, .job = point_.job};
    int error = 0;
    for (const int port : point_.ports) {
      listening_port attempt = listen_on(port, point_.one_machine);
      error = attempt.error;
      if (error == 0) {
        listener_ = std::move(attempt.socket);
        point_.ports = {port};
        break;
      }
      taken.ports.push_back(port);
    }
    // If a busy port belongs to a rank 0 with the same job name, either server might get the
    // other's ranks. Connecting to it as rank 0 makes both fail.
    if (!taken.ports.empty()) rendezvous_client(taken, 0, limit).try_gather("");
    require<device_error>(error == 0, "communicator: rank 0 cannot listen at ", point_, ": ",
                          system_reason(error), "; NCCL_COMM_ID=host:port names another port");
  }

  /// All-gathers `mine`, and returns once every rank has the result. The deadline ends the process.
  BERTH_LAZY std::string gather(std::string_view mine) {
    slots_[0] = mine;
    while (std::find(slots_.begin(), slots_.end(), std::nullopt) != slots_.end()) {
      if (limit_.expired()) give_up();
      serve();
    }
    std::string all;
    for (const auto& bytes : slots_) all += *bytes;
    send_to_ranks(message_kind::result, all);
    return all;
  }

 private:
  static constexpr std::size_t max_message_bytes = std::size_t{1} << 16;

  struct client {
    rendezvous_channel channel;
    std::optional<std::size_t> rank{};  ///< unset until it has identified itself
  };

  BERTH_LAZY void serve() {
    std::vector<rendezvous_channel*> channels;
    channels.reserve(clients_.size());
    for (client& each : clients_) channels.push_back(&each.channel);
    const bool connecting = await_channels(channels, listener_.get());
    // Drop closed connections first, so that a restarted rank finds its slot free.
    std::erase_if(clients_, [&](const client& each) {
      if (!each.channel.open() && each.rank) slots_[*each.rank].reset();
      return !each.channel.open();
    });
    for (client& each : clients_) {
      if (const auto message = each.channel.receive()) register_rank(each, *message);
    }
    if (connecting) accept_client();
  }

  void accept_client() {
    descriptor socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket.get() >= 0) {
      clients_.push_back({.channel = rendezvous_channel(std::move(socket), max_message_bytes)});
      clients_.back().channel.send(message_kind::greeting, point_.job);
    } else if (errno == EMFILE || errno == ENFILE) {
      // Out of file descriptors: drop the oldest connection that has not identified itself.
      const auto unknown = std::ranges::find(
          clients_, false, [](const client& each) { return each.rank.has_value(); });
      require<device_error>(unknown != clients_.end(), "communicator: rank 0 needs an open file ",
                            "for each of ", slots_.size(),
                            " ranks; raise the limit with ulimit -n");
      clients_.erase(unknown);
    }
  }

  BERTH_LAZY void register_rank(client& from, const rendezvous_message& message) {
    const std::string name = point_.job + "\n";
    const std::size_t end = message.body.find('\n', name.size());
    const bool ours = !from.rank && message.kind == message_kind::arrival &&
                      message.body.starts_with(name) && end != std::string::npos;
    const int rank =
        ours ? natural_number(message.body.substr(name.size(), end - name.size())) : -1;
    if (rank < 0 || std::cmp_greater_equal(rank, slots_.size()))
      return from.channel.close("it is no rank of this job");
    from.rank = static_cast<std::size_t>(rank);
    if (slots_[*from.rank]) {
      const std::string reason =
          text("two processes are rank ", rank, " of ", point_.job, " at ", point_,
               "; if they are of two jobs, give each job its own BERTH_JOB_ID");
      send_to_ranks(message_kind::conflict, reason);
      fail<device_error>("communicator: ", reason);
    }
    slots_[*from.rank] = message.body.substr(end + 1);
  }

  [[noreturn]] void give_up() {
    std::string missing;
    for (std::size_t rank = 0; rank < slots_.size(); ++rank) {
      if (!slots_[rank]) missing += text(missing.empty() ? "rank " : ", rank ", rank);
    }
    const std::string reason =
        text(missing, " did not arrive at ", point_, " (this job is ", point_.job, ") ", limit_);
    send_to_ranks(message_kind::overdue, reason);
    end_rank(0, reason);
  }

  /// Sends to one rank at a time, so that there is only one copy of a long message.
  void send_to_ranks(message_kind kind, std::string_view body) {
    listener_ = descriptor(-1);
    for (client& each : clients_) {
      if (!each.rank) continue;
      rendezvous_channel channel = std::move(each.channel);
      channel.send(kind, body);
      const countdown timeout(limit_.seconds());
      while (channel.sending() && !timeout.expired()) await_channels({&channel});
      if (channel.sending()) end_rank(0, "rank ", *each.rank, " did not take its answer ", timeout);
    }
  }

  rendezvous_address point_;
  countdown limit_;
  descriptor listener_{-1};
  std::vector<client> clients_;                    ///< the oldest first
  std::vector<std::optional<std::string>> slots_;  ///< the bytes of the ranks that have arrived
};

/// An all-gather of strings of any length over TCP. It waits for all ranks, and ends the process at
/// the deadline.
BERTH_LAZY inline std::string gather_at(const rendezvous_address& point, const launch_info& launch,
                                        std::string_view mine, double deadline) {
  const countdown limit(deadline);
  return launch.rank == 0 ? rendezvous_server(point, launch.size, limit).gather(mine)
                          : rendezvous_client(point, launch.rank, limit).gather(mine);
}

}  // namespace berth::detail
