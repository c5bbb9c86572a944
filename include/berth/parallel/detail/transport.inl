// Connecting a device to the other ranks, and ending a job.
#pragma once

#include <berth/parallel/transport.hpp>

namespace berth {
namespace detail {

BERTH_OUT_OF_LINE double default_deadline() {
  const std::string value(trimmed(environment("BERTH_DEADLINE")));
  if (value.empty()) return 600;
  char* end = nullptr;
  const double seconds = std::strtod(value.c_str(), &end);
  require(*end == '\0' && seconds > 0, "environment: BERTH_DEADLINE is '", value,
          "', not a positive number of seconds");
  return seconds;
}

BERTH_OUT_OF_LINE void check(const rank_options& options) {
  require(options.deadline > 0, "rank_options: the deadline is ", options.deadline,
          ", not a positive number of seconds");
}

BERTH_OUT_OF_LINE connection* connection_of(device& place, const rank_options& options) {
  check(options);
  const launch_info launch = read_launcher();
  require<device_error>(
      launch.launcher != launcher_kind::none || environment_number("PMI_SIZE", 1) == 1,
      "communicator: PMI_SIZE is ", environment("PMI_SIZE"),
      ", from a launcher that berth does not read; use Open MPI's mpirun, torchrun or srun");
  if (launch.size == 1) return nullptr;
  const rank_transport& transport = place.backend().transport;
  if (transport.refuses_torchrun != nullptr && launch.launcher == launcher_kind::torchrun) {
    fail<device_error>("communicator: ", transport.refuses_torchrun, "; start the ", launch.size,
                       " ranks with mpirun, or use GPUs");
  }
  require<device_error>(transport.connect != nullptr, "communicator: this is rank ", launch.rank,
                        " of ", launch.size, ", but the program was built without ",
                        transport.part);
  rank_transports& all = transports();
  const std::scoped_lock lock(all.mutex);
  connection*& known = all.by_device[&place];
  if (known == nullptr) known = &transport.connect(place, launch, options);
  return known;
}

}  // namespace detail

BERTH_OUT_OF_LINE void abandon_ranks() noexcept {
  try {
    if (!detail::transports().connected && read_launcher().size == 1) return;
  } catch (const std::exception&) {
    return;  // no rank can have connected with such an environment
  }
  detail::end_job();
}

}  // namespace berth
