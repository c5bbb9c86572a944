// A second axis stands where keep_axis belongs, and would convert to true.
// advice: this_argument_is_keep_axis_so_put_several_axes_in_braces
#include <berth/ops/reduce.hpp>

using namespace berth;

void axes_without_braces(const tensor<float, gpu<0>>& x) {
#ifdef CORRECTED
  sum(x, {0, 1});
#else
  sum(x, 0, 1);
#endif
}
