// A pipeline's second stage takes its input on another GPU than the first one leaves it on.
// devices: gpu<0> gpu<1>
#include <berth/parallel/pipeline.hpp>

using namespace berth;

void stage_input() {
  using batch = tensor<float, gpu<0>>;
#ifdef CORRECTED
  const auto first = [](const batch& x) { return transfer<gpu<1>>(x); };
#else
  const auto first = [](const batch& x) { return x; };
#endif
  const auto second = [](const tensor<float, gpu<1>>& x) { return x; };
  make_pipeline<batch>(boost::hana::make_tuple(first, second));
}
