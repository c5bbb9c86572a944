// In place of the simulated NCCL, for a worker on real GPUs or none.
#include <ranks/worker.hpp>

#ifndef BERTH_HAS_NCCL
void check_adoption(berth::gpu<0> /*tag*/) {}
void adopt_two_ranks() {}
#endif

long waits_so_far() { return 0; }
