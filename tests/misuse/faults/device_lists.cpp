// Two tensors are distributed over the same GPUs in another order.
// advice: device_lists_differ_so_call_join_on_and_redistribute
#include <berth/ops/functions.hpp>
#include <berth/parallel/spread.hpp>

using namespace berth;

void device_lists(const sharded<float, gpu<0>, gpu<1>>& a,
                  const sharded<float, gpu<1>, gpu<0>>& b) {
#ifdef CORRECTED
  a + shard<gpu<0>, gpu<1>>(join_on<gpu<0>>(b), 0);
#else
  a + b;
#endif
}
