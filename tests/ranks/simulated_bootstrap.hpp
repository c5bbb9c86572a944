// How the simulated NCCL's ranks find each other and exchange bytes: over TCP, by NCCL's rules.
#pragma once

#include <berth/io/detail/file.hpp>

#include <nccl.h>

#include <vector>

namespace simulated_nccl {

/// Ends a call with NCCL's status, and with what `ncclGetLastError` then says.
struct failure {
  ncclResult_t status;
  std::string warning;
};

/// An ordinary id is a random number and a port that is opened now, on the interface that
/// NCCL_SOCKET_IFNAME names or else the first that is not loopback. With NCCL_COMM_ID the id is
/// that address, which must lie in the subnet of an interface, and the number is always the same.
ncclUniqueId make_id();

/// The connections between rank 0 and the others.
class links {
 public:
  /// Rank 0 takes the first ranks that come with the id's number. The others give up after
  /// NCCL_SOCKET_RETRY_CNT further attempts, which by default is about a minute.
  links(const ncclUniqueId& id, int rank, int size);

  /// Every rank's bytes, in order. Throws if a rank has gone.
  std::vector<char> gather(const void* mine, std::size_t bytes) const;

 private:
  int rank_;
  std::size_t size_;
  std::vector<berth::detail::descriptor> peers_;  ///< rank 0 has the others, and they have rank 0
};

}  // namespace simulated_nccl
