// Addresses and listening ports, for IPv4 and IPv6 alike.
#pragma once

#include <berth/io/detail/file.hpp>

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <cstring>
#include <memory>
#include <span>
#include <vector>

namespace berth::detail {

inline std::string system_reason(int code) { return std::generic_category().message(code); }

/// The bytes that name the host in `address`, or none if it is neither IPv4 nor IPv6.
inline std::span<const std::byte> host_bytes(const sockaddr* address) {
  if (address != nullptr && address->sa_family == AF_INET)
    return as_bytes(std::span(&reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 1));
  if (address != nullptr && address->sa_family == AF_INET6)
    return as_bytes(std::span(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, 1));
  return {};
}

struct socket_address {
  union {
    sockaddr_in6 v6{};  ///< the larger one, so that all bytes start as zeros
    sockaddr_in v4;
    sockaddr any;
  };

  socklen_t size() const { return any.sa_family == AF_INET ? sizeof v4 : sizeof v6; }

  socket_address with_port(int port) const {
    socket_address out = *this;
    (any.sa_family == AF_INET ? out.v4.sin_port : out.v6.sin6_port) =
        htons(static_cast<std::uint16_t>(port));
    return out;
  }
};

struct host_addresses {
  std::vector<socket_address> all{};
  std::string problem{};  ///< why there are none
};

/// Resolves `host`, which blocks unless it is numeric.
inline host_addresses look_up_host(const std::string& host) {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  if (const int status = ::getaddrinfo(host.c_str(), nullptr, &wanted, &list); status != 0)
    return {.problem = text("the name cannot be looked up: ", ::gai_strerror(status))};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, ::freeaddrinfo);
  host_addresses found;
  for (const addrinfo* each = list; each != nullptr; each = each->ai_next) {
    if (!host_bytes(each->ai_addr).empty())
      std::memcpy(&found.all.emplace_back().v6, each->ai_addr, each->ai_addrlen);
  }
  return found;
}

inline bool in_subnet_of(const ifaddrs& nic, const socket_address& address) {
  const auto own = host_bytes(nic.ifa_addr);
  const auto mask = host_bytes(nic.ifa_netmask);
  const auto other = host_bytes(&address.any);
  if (own.size() != other.size() || mask.size() != other.size()) return false;
  for (std::size_t i = 0; i < other.size(); ++i) {
    if (((own[i] ^ other[i]) & mask[i]) != std::byte{0}) return false;
  }
  // Every interface is in the one link-local subnet, so such an address says which it means.
  const bool scoped = address.any.sa_family == AF_INET6 && address.v6.sin6_scope_id != 0;
  return !scoped || address.v6.sin6_scope_id == ::if_nametoindex(nic.ifa_name);
}

/// The name of an interface other than loopback in whose subnet `host` lies, or nothing.
inline std::string interface_beside(const std::string& host) {
  ifaddrs* list = nullptr;
  if (::getifaddrs(&list) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, ::freeifaddrs);
  for (const socket_address& address : look_up_host(host).all) {
    for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
      if ((each->ifa_flags & IFF_LOOPBACK) == 0 && in_subnet_of(*each, address))
        return each->ifa_name;
    }
  }
  return {};
}

/// A non-blocking TCP socket that child programs do not inherit.
inline descriptor open_socket(int family) {
  return descriptor(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

struct listening_port {
  descriptor socket;
  int error = 0;  ///< `errno`, if listening failed
};

/// Listens on 127.0.0.1, or else on all addresses of this machine. For other machines no single
/// address would do: its own name may mean loopback to it, as on Debian, and the address that they
/// use may be a translated one.
inline listening_port listen_on(int port, bool loopback_only) {
  socket_address address;
  address.v6.sin6_family = AF_INET6;
  descriptor made = loopback_only ? descriptor(-1) : open_socket(AF_INET6);
  if (made.get() >= 0) {
    const int off = 0;
    ::setsockopt(made.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  } else {
    address.v4.sin_family = AF_INET;
    address.v4.sin_addr.s_addr = htonl(loopback_only ? INADDR_LOOPBACK : INADDR_ANY);
    made = open_socket(AF_INET);
  }
  address = address.with_port(port);
  // SO_REUSEADDR, as an earlier job's connections stay in TIME_WAIT. A port in use still fails.
  const int on = 1;
  const bool listens =
      made.get() >= 0 && ::setsockopt(made.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
      ::bind(made.get(), &address.any, address.size()) == 0 && ::listen(made.get(), SOMAXCONN) == 0;
  return {.socket = std::move(made), .error = listens ? 0 : errno};
}

}  // namespace berth::detail
