// Ranks over the simulated NCCL that a test starts one by one. Inside network.sh, rank 0 and the
// test are on one host, and the other ranks behind a router. Otherwise all are on loopback.
#pragma once

#include <berth/base/launcher.hpp>
#include <berth/io/detail/file.hpp>

#include <arpa/inet.h>

#include <future>
#include <ranks/job.hpp>
#include <thread>

namespace testing {

inline std::string network_script() {
  return std::string(berth::detail::environment("BERTH_TEST_NETWORK"));
}

inline bool routed() { return !network_script().empty(); }

inline std::string first_host() { return routed() ? "10.1.0.2" : "127.0.0.1"; }

/// What the ranks of one job have in common.
struct plan {
  std::string variables;  ///< a launcher's, in which `$R` is the rank
  int size = 2;
  const char* scenario = "meet-a";
  const char* hosts = "node";  ///< rank 0 is on number 0 of these, and the others on number 1
};

/// A rank that runs beside the test.
class started_rank {
 public:
  started_rank(const plan& all, int rank, const std::string& prelude = "")
      : rank_(rank), run_(std::async(std::launch::async, [line = command(all, rank, prelude)] {
          return job(line);
        })) {}

  bool waits() const { return run_.wait_for(std::chrono::seconds(0)) != std::future_status::ready; }
  const job& ended() const { return run_.get(); }

  void check_passed() const {
    INFO(ended().output);
    CHECK(ended().status == 0);
    CHECK(ended().says(text("rank ", rank_, " passed")));
  }

 private:
  static std::string command(const plan& all, int rank, const std::string& prelude) {
    const std::string place =
        routed() ? text(shell_word(network_script()), " --on ", all.hosts, rank == 0 ? 0 : 1)
                 : "NCCL_SOCKET_IFNAME=lo";
    return text("-u NCCL_COMM_ID -u NCCL_SOCKET_IFNAME BERTH_DEADLINE=20 NCCL_SOCKET_RETRY_CNT=2 ",
                place, " sh -c 'R=", rank, "; N=", all.size, "; ", prelude, " env ", all.variables,
                " \"$@\"' sh ", shell_word(BERTH_SIMULATED_WORKER), " ", all.scenario, " cuda:0");
  }

  int rank_;
  std::shared_future<job> run_;
};

inline std::string by_hand(int port, const std::string& host = first_host()) {
  return text("RANK=$R WORLD_SIZE=$N MASTER_ADDR=", host, " MASTER_PORT=", port, " ");
}

inline void check_meets(const plan& all) {
  INFO(all.variables);
  std::vector<started_rank> ranks;
  ranks.reserve(static_cast<std::size_t>(all.size));
  for (int rank = 0; rank < all.size; ++rank) ranks.emplace_back(all, rank);
  for (const started_rank& each : ranks) each.check_passed();
}

/// Time for ranks to get as far as they can. If it is too short, a test shows less, but holds.
inline void let_ranks_run() { std::this_thread::sleep_for(std::chrono::milliseconds(700)); }

/// A socket of the test's own, on rank 0's host.
class test_socket {
 public:
  /// Port 0 is any that is free.
  bool listen_on(int port) {
    sockaddr_in address = address_of(port);
    return bind(socket_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 &&
           listen(socket_.get(), SOMAXCONN) == 0;
  }

  bool connect_to(int port) {
    sockaddr_in address = address_of(port);
    return connect(socket_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
  }

  int port() const {
    sockaddr_in address{};
    socklen_t size = sizeof address;
    REQUIRE(getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address), &size) == 0);
    return ntohs(address.sin_port);
  }

  int get() const { return socket_.get(); }

 private:
  static sockaddr_in address_of(int port) {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_port = htons(static_cast<std::uint16_t>(port));
    inet_pton(AF_INET, first_host().c_str(), &address.sin_addr);
    return address;
  }

  berth::detail::descriptor socket_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
};

inline int free_port() {
  test_socket any;
  REQUIRE(any.listen_on(0));
  return any.port();
}

}  // namespace testing
