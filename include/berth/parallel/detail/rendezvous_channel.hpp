// The TCP connection over which ranks exchange the NCCL unique id, and its messages.
#pragma once

#include <berth/parallel/detail/socket.hpp>

#include <poll.h>

#include <optional>

namespace berth::detail {

/// The server sends first, so a client sends nothing to a port that belongs to another program.
enum class message_kind : std::uint8_t {
  greeting,  ///< from rank 0: the job's name
  arrival,   ///< to rank 0: the job's name, the client's rank and its bytes
  result,    ///< from rank 0: every rank's bytes
  conflict,  ///< why the ranks may not be of one job
  overdue,   ///< the ranks that missed its deadline
};

struct rendezvous_message {
  message_kind kind;
  std::string body;
};

/// A non-blocking connection. Only `await_channels` waits, so one thread serves many, and a silent
/// one delays no other. A message is a signature, a kind, a 4-byte length and the body.
class rendezvous_channel {
 public:
  /// A message of more than `longest` bytes closes the channel.
  rendezvous_channel(descriptor socket, std::size_t longest)
      : socket_(std::move(socket)), longest_(longest) {}

  static rendezvous_channel call(const socket_address& address, std::size_t longest) {
    rendezvous_channel channel(open_socket(address.any.sa_family), longest);
    if (!channel.open() || (::connect(channel.socket_.get(), &address.any, address.size()) != 0 &&
                            errno != EINPROGRESS))
      channel.close(system_reason(errno));
    return channel;
  }

  bool open() const { return socket_.get() >= 0; }
  bool sending() const { return open() && !outgoing_.empty(); }
  /// Why it is closed.
  const std::string& problem() const { return problem_; }

  void close(std::string why) {
    socket_ = descriptor(-1);
    problem_ = std::move(why);
  }

  void send(message_kind kind, std::string_view body) {
    outgoing_ += signature;
    outgoing_ += static_cast<char>(kind);
    for (int shift = 24; shift >= 0; shift -= 8)
      outgoing_ += static_cast<char>(body.size() >> shift);
    outgoing_ += body;
  }

  /// The next message, if all of it has come. It may have come before the channel was closed.
  std::optional<rendezvous_message> receive() {
    if (incoming_.size() < header_bytes) return {};
    std::size_t length = 0;
    for (std::size_t i = signature.size() + 1; i < header_bytes; ++i)
      length = length << 8 | static_cast<unsigned char>(incoming_[i]);
    if (!incoming_.starts_with(signature) || length > longest_) {
      close("another program is there");
      return {};
    }
    if (incoming_.size() < header_bytes + length) return {};
    rendezvous_message message{.kind = static_cast<message_kind>(incoming_[signature.size()]),
                               .body = incoming_.substr(header_bytes, length)};
    incoming_.erase(0, header_bytes + length);
    return message;
  }

  pollfd interest() const {
    const int events = sending() ? POLLIN | POLLOUT : POLLIN;
    return {.fd = socket_.get(), .events = static_cast<short>(events), .revents = 0};
  }

  /// Sends and receives what it can without blocking.
  void advance() {
    std::array<char, 16384> piece{};
    const ssize_t got = ::recv(socket_.get(), piece.data(), piece.size(), 0);
    if (got == 0) return close("the connection was closed");
    incoming_.append(piece.data(), bytes_moved(got));
    if (!sending()) return;
    const ssize_t sent = ::send(socket_.get(), outgoing_.data(), outgoing_.size(), MSG_NOSIGNAL);
    outgoing_.erase(0, bytes_moved(sent));
  }

 private:
  static constexpr std::string_view signature = "berth meeting 1\n";
  static constexpr std::size_t header_bytes = signature.size() + 1 + 4;

  std::size_t bytes_moved(ssize_t result) {
    if (result >= 0) return static_cast<std::size_t>(result);
    if (errno != EAGAIN && errno != EINTR) close(system_reason(errno));
    return 0;
  }

  descriptor socket_;
  std::size_t longest_;
  std::string incoming_, outgoing_, problem_;
};

/// Polls briefly, and advances the channels that are ready. Returns whether `listener` has a
/// connection to accept.
inline bool await_channels(const std::vector<rendezvous_channel*>& channels, int listener = -1) {
  std::vector<pollfd> watched;
  watched.reserve(channels.size() + 1);
  for (const rendezvous_channel* channel : channels) watched.push_back(channel->interest());
  watched.push_back({.fd = listener, .events = POLLIN, .revents = 0});
  constexpr int milliseconds = 50;
  if (::poll(watched.data(), watched.size(), milliseconds) < 0 && errno != EINTR)
    fail<device_error>("communicator: cannot wait for the other ranks: ", system_reason(errno));
  for (std::size_t i = 0; i < channels.size(); ++i) {
    if (watched[i].revents != 0) channels[i]->advance();
  }
  return watched.back().revents != 0;
}

}  // namespace berth::detail
