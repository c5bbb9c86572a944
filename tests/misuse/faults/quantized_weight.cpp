// A quantized weight is used on another GPU.
// devices: gpu<1> gpu<0>
#include <berth/ops/transfer.hpp>
#include <berth/quant/quantized.hpp>

using namespace berth;

void quantized_weight(const tensor<bf16, gpu<1>>& x, const quantized<gpu<0>>& packed) {
#ifdef CORRECTED
  matmul_transposed(x, transfer<gpu<1>>(packed));
#else
  matmul_transposed(x, packed);
#endif
}
