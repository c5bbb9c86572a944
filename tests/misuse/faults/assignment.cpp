// A tensor is assigned to a variable on another GPU.
// devices: gpu<0> gpu<1>
#include <berth/ops/transfer.hpp>

using namespace berth;

void assignment(tensor<float, gpu<0>>& to, const tensor<float, gpu<1>>& from) {
#ifdef CORRECTED
  to = transfer<gpu<0>>(from);
#else
  to = from;
#endif
}
