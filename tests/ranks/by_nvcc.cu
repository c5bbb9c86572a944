// This only has to compile.
#include <berth/parallel/nccl.cuh>

template berth::communicator<berth::gpu<1>> berth::adopt_communicator<berth::gpu<1>>(
    ncclComm_t, const rank_options&);
