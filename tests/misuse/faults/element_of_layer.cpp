// A bf16 layer is given floats.
// advice: wrong_element_type_so_call_cast<float>
#include <berth/nn/linear.hpp>
#include <berth/ops/functions.hpp>

using namespace berth;

void element_of_layer(const linear<bf16, gpu<0>>& layer, const tensor<float, gpu<0>>& x) {
#ifdef CORRECTED
  layer(cast<bf16>(x));
#else
  layer(x);
#endif
}
