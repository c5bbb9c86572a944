// A partial sum is used as if it were complete.
// advice: a_partial_sum_is_incomplete_so_call_sum_on_or_replicate
#include <berth/ops/functions.hpp>
#include <berth/parallel/spread.hpp>

using namespace berth;

void partial_sum(const partial<float, gpu<0>, gpu<1>>& x) {
#ifdef CORRECTED
  exp(sum_on<gpu<0>>(x));
#else
  exp(x);
#endif
}
