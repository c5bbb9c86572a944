// A penalty on a replicated tensor would count once for each device.
// advice: each_replica_would_count_so_call_on_each_and_as_partial
#include <berth/ops/reduce.hpp>
#include <berth/parallel/spread.hpp>

using namespace berth;

void sum_of_replicas(const replicated<float, gpu<0>, gpu<1>>& x) {
  const auto penalty = [](const auto& own) { return sum(own * own); };
#ifdef CORRECTED
  as_partial(on_each(penalty, x));
#else
  sum_of_each(penalty, x);
#endif
}
