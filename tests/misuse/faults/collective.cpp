// The token count is on another GPU than the communicator.
// devices: gpu<0> gpu<1>
#include <berth/ops/transfer.hpp>
#include <berth/parallel/communicator.hpp>

using namespace berth;

auto count(const communicator<gpu<0>>& ranks, const tensor<std::int64_t, gpu<1>>& tokens) {
#ifdef CORRECTED
  return ranks.all_reduce(transfer<gpu<0>>(tokens));
#else
  return ranks.all_reduce(tokens);
#endif
}
