// The labels are floats.
// advice: wrong_element_type_so_call_cast<float,float>
#include <berth/loss/cross_entropy.hpp>
#include <berth/ops/functions.hpp>

using namespace berth;

void element_of_labels(const tensor<float, gpu<0>>& logits, const tensor<float, gpu<0>>& labels) {
#ifdef CORRECTED
  cross_entropy(logits, cast<int>(labels));
#else
  cross_entropy(logits, labels);
#endif
}
