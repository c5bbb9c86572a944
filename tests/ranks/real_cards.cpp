// In place of simulated_nccl.cpp, for a worker on real cards or none.
#include <cstdio>
#include <ranks/worker.hpp>

void check_adoption(berth::gpu<0> /*tag*/) {
  std::puts("skipped: adopting an NCCL communicator, which only the simulated worker does");
}
long waits_so_far() { return 0; }
