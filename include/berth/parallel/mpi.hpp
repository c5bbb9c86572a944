// Ranks on CPU devices, over MPI. One file of a program includes this; `berth::mpi` has that file.
#pragma once

#include <berth/parallel/communicator.hpp>
#include <berth/parallel/detail/mpi_session.hpp>

#include <mpi.h>

namespace berth {

/// A communicator over a duplicate of the caller's `comm`. All of its ranks call this, and it waits
/// for them. MPI has been initialized with `MPI_THREAD_MULTIPLE`.
template <Cpu D>
communicator<D> adopt_communicator(MPI_Comm comm, const rank_options& options = {}) {
  using namespace detail;
  check(options);
  require(comm != MPI_COMM_NULL, "adopt_communicator: the communicator is MPI_COMM_NULL");
  connection& link = mpi_session::started(read_launcher(), options.deadline)
                         .connect(device_for<D>(), comm, options.deadline);
  return access::typed<communicator<D>>(rank_group{&link, options.deadline});
}

}  // namespace berth
