// A sharded tensor is given where a plain one is expected.
// advice: a_distributed_tensor_does_not_fit_so_call_join_on_or_on_each
#include <berth/ops/functions.hpp>
#include <berth/parallel/spread.hpp>

using namespace berth;

void sharded_for_plain(const sharded<float, gpu<0>, gpu<1>>& x) {
#ifdef CORRECTED
  abs(join_on<gpu<0>>(x));
#else
  abs(x);
#endif
}
