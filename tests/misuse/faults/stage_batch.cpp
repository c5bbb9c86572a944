// A pipeline's loss takes its targets on the first GPU, though it runs on the second.
// devices: gpu<1> gpu<0>
#include <berth/parallel/pipeline.hpp>

using namespace berth;

void stage_batch() {
  using first = tensor<float, gpu<0>>;
  using second = tensor<float, gpu<1>>;
  const auto start = pipeline<first>().then([](const first& x) { return transfer<gpu<1>>(x); });
#ifdef CORRECTED
  const auto loss = [](const second& y, const second& /*targets*/) { return y; };
#else
  const auto loss = [](const second& y, const first& /*targets*/) { return y; };
#endif
  start.then(loss);
}
