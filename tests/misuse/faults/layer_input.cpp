// An input on the first GPU is fed to a layer on the second.
// devices: gpu<0> gpu<1>
#include <berth/nn/linear.hpp>

using namespace berth;

void layer_input(const linear<bf16, gpu<1>>& layer, const tensor<bf16, gpu<0>>& x) {
#ifdef CORRECTED
  layer(transfer<gpu<1>>(x));
#else
  layer(x);
#endif
}
