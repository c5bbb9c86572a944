// The rendezvous address of a job on GPUs, and the job's identity.
#pragma once

#include <berth/base/launcher.hpp>

#include <algorithm>
#include <optional>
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

inline constexpr int last_port = 65535;

inline std::string without_brackets(std::string_view host) {
  const bool enclosed = host.starts_with('[') && host.ends_with(']');
  return std::string(enclosed ? host.substr(1, host.size() - 2) : host);
}

struct host_and_port {
  std::string host;
  int port;
};

/// The host and port in NCCL_COMM_ID, if it is set.
inline std::optional<host_and_port> read_comm_id() {
  const auto value = environment("NCCL_COMM_ID");
  if (value.empty()) return {};
  const auto host = value.substr(0, value.rfind(':'));
  host_and_port named{
      .host = without_brackets(host),
      .port = natural_number(value.substr(std::min(value.size(), host.size() + 1)))};
  // Without brackets, the end of an IPv6 address could be taken for the port.
  const bool clear = named.host != host || host.find_first_of("[]:") == std::string_view::npos;
  require(clear && !named.host.empty() && named.port > 0 && named.port <= last_port,
          "environment: NCCL_COMM_ID is '", value, "', not host:port or [IPv6 address]:port");
  return named;
}

/// The launcher's name for this job, as the variables that hold it. It must be the same in all
/// ranks, so it has neither the host, which they may spell differently, nor torchrun's count of
/// restarts, which is each machine's own.
inline std::string job_identity(const launch_info& launch) {
  const auto shown = [](const char* name) {
    return environment(name).empty() ? "" : text(", ", name, "=", environment(name));
  };
  if (!environment("BERTH_JOB_ID").empty()) return shown("BERTH_JOB_ID");
  const auto run = environment("TORCHELASTIC_RUN_ID");
  if (launch.launcher == launcher_kind::torchrun && !run.empty() && run != "none")
    return shown("TORCHELASTIC_RUN_ID");
  // Use a launcher's job id if it started all ranks, even if a script then set torchrun's
  // variables. Otherwise the job may span several launches.
  if (const int size = environment_number("OMPI_COMM_WORLD_SIZE", 0); size > 0)
    return size == launch.size ? shown("PMIX_NAMESPACE") : "";
  if (environment_number("SLURM_STEP_NUM_TASKS", 0) == launch.size)
    return shown("SLURM_JOB_ID") + shown("SLURM_STEP_ID");
  return {};
}

/// A few ports derived from a hash of `name`. They lie above Linux's ephemeral ports, and so far
/// from those that users give their jobs.
inline std::vector<int> ports_for(std::string_view name, int master_port) {
  constexpr int first_port = 61000;
  constexpr std::size_t count = 4;
  constexpr int neighbourhood = 100;
  // FNV-1a, because std::hash may differ between the ranks' builds.
  u64 hash = 0xCBF29CE484222325;
  const auto mix = [&](unsigned char byte) { hash = (hash ^ byte) * 0x100000001B3; };
  for (const char letter : name) mix(static_cast<unsigned char>(letter));
  std::vector<int> ports;
  for (unsigned char attempt = 0; ports.size() < count; ++attempt) {
    mix(attempt);
    const int port = first_port + static_cast<int>(hash % (last_port + 1 - first_port));
    if (std::abs(port - master_port) > neighbourhood) ports.push_back(port);
  }
  return ports;
}

inline constexpr const char* loopback_host = "127.0.0.1";

/// `named` overrides the launcher's address. Empty if neither gives one.
inline std::string host_of_rank_0(const launch_info& launch,
                                  const std::optional<host_and_port>& named) {
  const std::string host = named ? named->host : without_brackets(environment("MASTER_ADDR"));
  const bool listed = host.empty() && launch.launcher == launcher_kind::slurm;
  return listed ? first_slurm_host(environment("SLURM_STEP_NODELIST")) : host;
}

/// Whether all ranks are on this machine, by the launcher's count or else by rank 0's `host`. Names
/// are not looked up, because Debian gives a machine's own name a loopback address.
inline bool on_one_machine(const launch_info& launch, std::string_view host = {}) {
  if (launch.local_size_known) return launch.local_size == launch.size;
  return host == "localhost" || host == "::1" ||
         (host.starts_with("127.") && host.find_first_not_of("0123456789.") == host.npos);
}

struct rendezvous_address {
  std::string host;          ///< rank 0's
  std::vector<int> ports;    ///< rank 0 listens on the first that is free
  std::string job;           ///< must be the same in all ranks
  bool one_machine = false;  ///< rank 0 listens on loopback only

  friend std::string to_string(const rendezvous_address& point) {
    std::string out = text(point.host, point.ports.size() == 1 ? ", port" : ", ports");
    for (const int port : point.ports) out += text(" ", port);
    return out;
  }
};

/// `named` overrides the launcher's address. Throws if neither gives rank 0's host.
BERTH_LAZY inline rendezvous_address find_rendezvous_address(
    const launch_info& launch, const std::optional<host_and_port>& named) {
  const std::string host = host_of_rank_0(launch, named);
  require<device_error>(!host.empty(), "communicator: rank ", launch.rank,
                        " does not know where rank 0 is; set MASTER_ADDR to its host",
                        launch.launcher == launcher_kind::open_mpi ? ", or link berth::mpi" : "");
  const bool torchrun = launch.launcher == launcher_kind::torchrun;
  const int master_port = environment_number("MASTER_PORT", torchrun ? 29500 : 0);
  require(master_port <= last_port, "environment: MASTER_PORT is ", master_port, ", not a port");

  std::string name = job_identity(launch);
  if (master_port > 0) name += text(", MASTER_PORT=", master_port);
  if (named) name += text(", NCCL_COMM_ID's port ", named->port);
  // The size is left out of the ports, so that a rank with a wrong one can say what it found.
  std::vector<int> ports = ports_for(name, master_port);
  // torchrun's own store has MASTER_PORT, and the next job's store often has the port after it.
  if (named || (master_port > 0 && !torchrun))
    ports.insert(ports.begin(), named ? named->port : master_port);
  const bool local = on_one_machine(launch, host);
  return {.host = local ? loopback_host : host,
          .ports = ports,
          .job = text(launch.size, " ranks", name),
          .one_machine = local};
}

}  // namespace berth::detail
