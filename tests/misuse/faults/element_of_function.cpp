// A function of floating-point numbers is given integers.
// advice: wrong_element_type_so_call_cast<int>
#include <berth/ops/functions.hpp>

using namespace berth;

void element_of_function(const tensor<int, gpu<0>>& x) {
#ifdef CORRECTED
  exp(cast<float>(x));
#else
  exp(x);
#endif
}
