// In place of simulated_nccl.cpp, for a worker on real cards or none.
#include <ranks/worker.hpp>

// Only the simulated worker adopts an NCCL communicator.
void check_adoption(berth::gpu<0> /*tag*/) {}
long waits_so_far() { return 0; }
