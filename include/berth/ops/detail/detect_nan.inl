// The check behind `detect_nan`.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/reduce.hpp>
#include <berth/ops/detect_nan.hpp>

namespace berth {

BERTH_OUT_OF_LINE void detect_nan::check(const char* operation, const detail::array& x,
                                         bool backward) {
  using namespace detail;
  // A recomputed part was checked in its first run, and may now leave its result unwritten.
  const bool repeated = !backward && pass_context::current().run == checkpoint_run::second;
  if (!x || !is_floating(x.type) || repeated) return;
  float largest = 0;
  download(&largest, reduce(x, reducer::maximum, 0, x.rank(), dtype::f32));
  if (!std::isnan(largest)) return;
  throw not_finite(text("detect_nan: ", backward ? "the backward pass of '" : "'", operation,
                        "' gave a NaN, in a ", backward ? "gradient" : "result", " of shape ",
                        x.extents, " on ", x.place().name()));
}

}  // namespace berth
