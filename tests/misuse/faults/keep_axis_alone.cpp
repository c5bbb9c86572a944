// keep_axis stands where the axis belongs, and would count as axis 1.
// advice: keep_axis_is_not_an_axis_so_name_the_axis_first
#include <berth/ops/reduce.hpp>

using namespace berth;

void keep_axis_alone(const tensor<float, gpu<0>>& x) {
#ifdef CORRECTED
  sum(x, {}, keep_axis);
#else
  sum(x, keep_axis);
#endif
}
