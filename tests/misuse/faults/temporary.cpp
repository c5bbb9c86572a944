// A slice is assigned to, which would write nothing.
// advice: a_temporary_is_not_written_so_call_transfer
#include <berth/ops/layout.hpp>
#include <berth/ops/transfer.hpp>

using namespace berth;

void temporary(const tensor<float, gpu<0>>& x, const tensor<float, gpu<0>>& y) {
#ifdef CORRECTED
  transfer(y, slice(x, 0, 0, 2));
#else
  slice(x, 0, 0, 2) = y;
#endif
}
