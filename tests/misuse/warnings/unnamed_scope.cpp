// A scope without a name ends at once. Each of the lines 9 to 12 must draw a warning.
#include <berth/nn/decoding.hpp>
#include <berth/nn/linear.hpp>
#include <berth/nn/routing.hpp>

using namespace berth;

void unnamed_scope() {
  no_grad();
  decoding();
  without_adapters();
  router_watch();
}
