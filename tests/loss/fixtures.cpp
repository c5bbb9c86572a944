// The losses against PyTorch's float64 results, in every element type and on every route.
#include "fixture.hpp"

using namespace berth;
using namespace testing;

DEVICE_TEST("loss fixtures agree with PyTorch") {
  losses::check_fixtures(loss_calls<float, D>{});
  losses::check_fixtures(loss_calls<bf16, D>{});
  losses::check_fixtures(loss_calls<f16, D>{});
}
