// A float tensor is multiplied with a bf16 matrix.
// advice: element_types_differ_so_call_cast<float,bf16>
#include <berth/ops/functions.hpp>
#include <berth/ops/matmul.hpp>

using namespace berth;

void element_types(const tensor<float, gpu<0>>& a, const tensor<bf16, gpu<0>>& b) {
#ifdef CORRECTED
  matmul(cast<bf16>(a), b);
#else
  matmul(a, b);
#endif
}
