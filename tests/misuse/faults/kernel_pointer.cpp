// One's own kernel is queued on another GPU than its tensor is on.
// devices: gpu<1> gpu<0>
#include <berth/ops/transfer.hpp>
#include <berth/tensor/enqueue.hpp>

using namespace berth;

void kernel_pointer(void (*launch)(CUstream_st*, const float*), const tensor<float, gpu<0>>& x) {
#ifdef CORRECTED
  enqueue<gpu<1>>(launch, transfer<gpu<1>>(x));
#else
  enqueue<gpu<1>>(launch, x);
#endif
}
