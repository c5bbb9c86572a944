// The options of a pipeline's run.
#pragma once

#include <berth/parallel/trace.hpp>

#include <functional>

namespace berth {

/// What a training step of a pipeline does besides its passes.
struct pipeline_options {
  berth::trace* trace = nullptr;
  /// Is given each stage's backward pass of the last micro-batch, and must call it. After those
  /// passes the gradients are final, so reducing them over ranks can start. A `pass` also
  /// submits the work that other devices do meanwhile.
  std::function<void(const std::function<void()>& pass)> around_final_backward{};
};

}  // namespace berth
