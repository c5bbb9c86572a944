// How rank 0 receives the other ranks of its job, and nobody else.
#pragma once

#include <berth/parallel/detail/rendezvous_client.hpp>

namespace berth::detail {

class rendezvous_server {
 public:
  /// Takes the first of the point's ports that is free.
  rendezvous_server(rendezvous_address point, int ranks, const countdown& limit)
      : point_(std::move(point)), limit_(limit), seats_(static_cast<std::size_t>(ranks)) {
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
    // If the owner of a port is a rank 0 with the same name, either of the two might get the
    // other's ranks. Arriving there as rank 0 stops both.
    if (!taken.ports.empty()) rendezvous_client(taken, 0, limit).visit("");
    require<device_error>(error == 0, "communicator: rank 0 cannot listen at ", point_, ": ",
                          system_reason(error), "; NCCL_COMM_ID=host:port names another port");
  }

  /// Every rank's bytes, in order, once each rank has been sent them. The deadline ends the
  /// process.
  std::string gather(std::string_view mine) {
    seats_[0] = mine;
    while (std::find(seats_.begin(), seats_.end(), std::nullopt) != seats_.end()) {
      if (limit_.expired()) give_up();
      serve();
    }
    std::string all;
    for (const auto& bytes : seats_) all += *bytes;
    tell_ranks(note_kind::result, all);
    return all;
  }

 private:
  static constexpr std::size_t longest_note = std::size_t{1} << 16;

  struct visitor {
    rendezvous_channel line;
    std::optional<std::size_t> rank{};  ///< a stranger has none
  };

  void serve() {
    std::vector<rendezvous_channel*> lines;
    lines.reserve(visitors_.size());
    for (visitor& each : visitors_) lines.push_back(&each.line);
    const bool called = await_lines(lines, listener_.get());
    // First, so that a rank that has been started again finds its seat free.
    std::erase_if(visitors_, [&](const visitor& each) {
      if (!each.line.open() && each.rank) seats_[*each.rank].reset();
      return !each.line.open();
    });
    for (visitor& each : visitors_) {
      if (const auto note = each.line.receive()) seat(each, *note);
    }
    if (called) let_in();
  }

  void let_in() {
    descriptor socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket.get() >= 0) {
      visitors_.push_back({.line = rendezvous_channel(std::move(socket), longest_note)});
      visitors_.back().line.send(note_kind::greeting, point_.job);
    } else if (errno == EMFILE || errno == ENFILE) {
      // Silent strangers do no harm until they use up the open files. The oldest makes room.
      const auto stranger = std::ranges::find(
          visitors_, false, [](const visitor& each) { return each.rank.has_value(); });
      require<device_error>(stranger != visitors_.end(), "communicator: rank 0 needs an open file ",
                            "for each of ", seats_.size(),
                            " ranks; raise the limit with ulimit -n");
      visitors_.erase(stranger);
    }
  }

  void seat(visitor& caller, const rendezvous_message& note) {
    const std::string name = point_.job + "\n";
    const std::size_t end = note.body.find('\n', name.size());
    const bool ours = !caller.rank && note.kind == note_kind::arrival &&
                      note.body.starts_with(name) && end != std::string::npos;
    const int rank = ours ? natural_number(note.body.substr(name.size(), end - name.size())) : -1;
    if (rank < 0 || std::cmp_greater_equal(rank, seats_.size()))
      return caller.line.close("it is no rank of this job");
    caller.rank = static_cast<std::size_t>(rank);
    if (seats_[*caller.rank]) {
      const std::string reason =
          text("two processes are rank ", rank, " of ", point_.job, " at ", point_,
               "; if they are of two jobs, give each job its own BERTH_JOB_ID");
      tell_ranks(note_kind::conflict, reason);
      fail<device_error>("communicator: ", reason);
    }
    seats_[*caller.rank] = note.body.substr(end + 1);
  }

  [[noreturn]] void give_up() {
    std::string missing;
    for (std::size_t rank = 0; rank < seats_.size(); ++rank) {
      if (!seats_[rank]) missing += text(missing.empty() ? "rank " : ", rank ", rank);
    }
    const std::string reason =
        text(missing, " did not arrive at ", point_, " (this job is ", point_.job, ") ", limit_);
    tell_ranks(note_kind::overdue, reason);
    end_rank(0, reason);
  }

  /// One after the other, so that there is only one copy of a long note.
  void tell_ranks(note_kind kind, std::string_view body) {
    listener_ = descriptor(-1);
    for (visitor& each : visitors_) {
      if (!each.rank) continue;
      rendezvous_channel line = std::move(each.line);
      line.send(kind, body);
      const countdown patience(limit_.seconds());
      while (line.sending() && !patience.expired()) await_lines({&line});
      if (line.sending()) end_rank(0, "rank ", *each.rank, " did not take its answer ", patience);
    }
  }

  rendezvous_address point_;
  countdown limit_;
  descriptor listener_{-1};
  std::vector<visitor> visitors_;                  ///< the oldest first
  std::vector<std::optional<std::string>> seats_;  ///< the bytes of the ranks that are here
};

/// Every rank's bytes, in order, over TCP. They may differ in length. It waits for all ranks, and
/// ends the process at the deadline.
inline std::string gather_at(const rendezvous_address& point, const launch_info& launch,
                             std::string_view mine, double deadline) {
  const countdown limit(deadline);
  return launch.rank == 0 ? rendezvous_server(point, launch.size, limit).gather(mine)
                          : rendezvous_client(point, launch.rank, limit).attend(mine);
}

}  // namespace berth::detail
