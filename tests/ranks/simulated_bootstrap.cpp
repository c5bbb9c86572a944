// It shares no socket code with berth, whose own is under test. It knows only IPv4.
#include <berth/base/launcher.hpp>

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/tcp.h>

#include <cstring>
#include <map>
#include <memory>
#include <random>
#include <ranks/simulated_bootstrap.hpp>
#include <thread>

namespace simulated_nccl {
namespace {

using namespace berth::detail;

struct handle {
  sockaddr_in root;
  u32 number;
};

struct arrival {
  u32 number;
  int rank;
};

void check(bool condition, const std::string& warning, ncclResult_t status = ncclSystemError) {
  if (!condition) throw failure{status, warning};
}

/// The ports of the ordinary ids that are not used yet, by their numbers.
std::map<u32, descriptor>& roots() {
  static std::map<u32, descriptor> open;
  return open;
}

sockaddr_in& ipv4(sockaddr* address) { return *reinterpret_cast<sockaddr_in*>(address); }
sockaddr* generic(sockaddr_in& address) { return reinterpret_cast<sockaddr*>(&address); }

/// The address of the first interface that `fits`.
template <class Fits>
sockaddr_in interface_that(Fits fits) {
  ifaddrs* list = nullptr;
  check(getifaddrs(&list) == 0, "getifaddrs failed");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr != nullptr && each->ifa_addr->sa_family == AF_INET && fits(*each))
      return ipv4(each->ifa_addr);
  }
  throw failure{ncclSystemError, "no usable interface"};
}

/// The first address of the host, and no other.
sockaddr_in named_root(const std::string& name) {
  const std::size_t colon = name.rfind(':');
  addrinfo wanted{};
  wanted.ai_family = AF_INET;
  addrinfo* found = nullptr;
  const std::string host = name.substr(0, colon);
  check(getaddrinfo(host.c_str(), name.substr(colon + 1).c_str(), &wanted, &found) == 0,
        "invalid NCCL_COMM_ID", ncclInvalidArgument);
  const sockaddr_in root = ipv4(found->ai_addr);
  freeaddrinfo(found);
  interface_that([&](const ifaddrs& each) {
    const u32 difference = ipv4(each.ifa_addr).sin_addr.s_addr ^ root.sin_addr.s_addr;
    return (difference & ipv4(each.ifa_netmask).sin_addr.s_addr) == 0;
  });
  return root;
}

descriptor new_socket() {
  descriptor made(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(made.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  setsockopt(made.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  return made;
}

descriptor listen_at(sockaddr_in& address) {
  descriptor port = new_socket();
  socklen_t size = sizeof address;
  check(bind(port.get(), generic(address), size) == 0 && listen(port.get(), SOMAXCONN) == 0 &&
            getsockname(port.get(), generic(address), &size) == 0,
        "the root's address is in use");
  return port;
}

descriptor connect_to(sockaddr_in address) {
  const int retries = environment_number("NCCL_SOCKET_RETRY_CNT", 34);
  for (int attempt = 0; attempt <= retries; ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100) * attempt);
    descriptor peer = new_socket();
    if (connect(peer.get(), generic(address), sizeof address) == 0) return peer;
  }
  throw failure{ncclRemoteError, "too many attempts to reach the root"};
}

void put(const descriptor& peer, const void* from, std::size_t bytes) {
  check(send(peer.get(), from, bytes, MSG_NOSIGNAL) == static_cast<ssize_t>(bytes),
        "a rank has gone", ncclRemoteError);
}

void get(const descriptor& peer, void* to, std::size_t bytes) {
  check(recv(peer.get(), to, bytes, MSG_WAITALL) == static_cast<ssize_t>(bytes), "a rank has gone",
        ncclRemoteError);
}

descriptor root_of(handle& id) {
  if (!environment("NCCL_COMM_ID").empty()) return listen_at(id.root);
  auto opened = roots().extract(id.number);
  check(!opened.empty(), "the id has been used before, or is not rank 0's", ncclInvalidUsage);
  return std::move(opened.mapped());
}

}  // namespace

ncclUniqueId make_id() {
  handle made{};
  if (const std::string named(environment("NCCL_COMM_ID")); !named.empty()) {
    made.root = named_root(named);
  } else {
    std::string_view wanted = environment("NCCL_SOCKET_IFNAME");
    if (wanted.starts_with('=')) wanted.remove_prefix(1);
    made.root = interface_that([&](const ifaddrs& each) {
      const std::string_view name = each.ifa_name;
      return wanted.empty() ? name != "lo" : name == wanted;
    });
    made.number = std::random_device()();
    roots().emplace(made.number, listen_at(made.root));
  }
  ncclUniqueId id{};
  std::memcpy(id.internal, &made, sizeof made);
  return id;
}

links::links(const ncclUniqueId& id, int rank, int size)
    : rank_(rank), size_(static_cast<std::size_t>(size)) {
  handle given{};
  std::memcpy(&given, id.internal, sizeof given);
  if (rank != 0) {
    const arrival me{given.number, rank};
    put(peers_.emplace_back(connect_to(given.root)), &me, sizeof me);
    return;
  }
  const descriptor root = root_of(given);
  std::map<int, descriptor> arrived;
  while (arrived.size() + 1 < size_) {
    descriptor peer(accept(root.get(), nullptr, nullptr));
    arrival other{};
    get(peer, &other, sizeof other);
    if (other.number != given.number) continue;
    check(arrived.emplace(other.rank, std::move(peer)).second, "a rank has come twice");
  }
  for (auto& [other, peer] : arrived) peers_.push_back(std::move(peer));
}

std::vector<char> links::gather(const void* mine, std::size_t bytes) const {
  std::vector<char> all(bytes * size_);
  if (rank_ != 0) {
    put(peers_[0], mine, bytes);
    get(peers_[0], all.data(), all.size());
    return all;
  }
  std::memcpy(all.data(), mine, bytes);
  for (std::size_t other = 1; other < size_; ++other)
    get(peers_[other - 1], &all[other * bytes], bytes);
  for (const descriptor& peer : peers_) put(peer, all.data(), all.size());
  return all;
}

}  // namespace simulated_nccl
