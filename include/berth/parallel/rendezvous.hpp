// How ranks on GPUs find each other, and the check that each has cards of its own.
#pragma once

#include <berth/base/launcher.hpp>

#include <string>
#include <vector>

namespace berth::detail {

/// The first host of a Slurm list such as "gpu[03-05,9],login1".
inline std::string first_slurm_host(std::string_view list) {
  std::string host;
  for (std::size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    const std::size_t close = list.find(']', i);
    require(close != std::string_view::npos, "environment: the node list '", list, "' lacks a ]");
    host += list.substr(i + 1, list.find_first_of("-,]", i) - i - 1);
    i = close;
  }
  return host;
}

/// The "host:port" at which rank 0 listens, or nothing if the launcher does not give one.
inline std::string rendezvous_address(const launch_info& launch) {
  if (!environment("NCCL_COMM_ID").empty()) return std::string(environment("NCCL_COMM_ID"));
  std::string host(environment("MASTER_ADDR"));
  int port = environment_number("MASTER_PORT", 29500);
  // torchrun's own store has MASTER_PORT.
  if (launch.launcher == launcher_kind::torchrun) port += port < 65535 ? 1 : -1;
  if (launch.launcher == launcher_kind::slurm) {
    if (host.empty()) host = first_slurm_host(environment("SLURM_STEP_NODELIST"));
    // Steps that share a machine need different ports. These lie below Linux's ephemeral ones.
    const i64 step =
        i64{environment_number("SLURM_JOB_ID", 0)} * 101 + environment_number("SLURM_STEP_ID", 0);
    port = environment_number("MASTER_PORT", static_cast<int>(20000 + step % 9000));
  }
  if (host.empty()) return {};
  const bool ipv6 = host.find(':') != std::string::npos && host[0] != '[';
  return text(ipv6 ? "[" : "", host, ipv6 ? "]:" : ":", port);
}

/// Which rank uses which card, over all of the ranks' devices so far.
class card_claims {
 public:
  /// Bytes of a claim.
  static constexpr std::size_t size = 128;

  static std::string claim(const std::string& identity, const std::string& device_name) {
    std::string out = text(identity, "\n", device_name);
    out.resize(size);
    return out;
  }

  /// Takes a claim from each rank, in order. Throws if two ranks have one card.
  void add(std::string_view claims) {
    for (int rank = 0; !claims.empty(); ++rank, claims.remove_prefix(size)) {
      const auto one = claims.substr(0, std::min(size, claims.find('\0')));
      const std::size_t split = one.find('\n');
      const entry next{rank, std::string(one.substr(0, split)), std::string(one.substr(split + 1))};
      for (const entry& known : entries_) {
        require<device_error>(known.rank == rank || known.identity != next.identity,
                              "communicator: rank ", known.rank, "'s ", known.name, " and rank ",
                              rank, "'s ", next.name, " are the same card, ", next.identity,
                              advice);
      }
      entries_.push_back(next);
    }
  }

  static constexpr const char* advice =
      "; start no more ranks than there are cards, or set BERTH_ALLOW_SHARED_CARDS=1 for a test";

 private:
  struct entry {
    int rank;
    std::string identity, name;
  };
  std::vector<entry> entries_;
};

}  // namespace berth::detail
