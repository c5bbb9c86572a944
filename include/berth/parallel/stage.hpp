// A pipeline's stages with their types erased, and the options of a run.
#pragma once

#include <berth/parallel/trace.hpp>
#include <berth/tensor/detail/variable.hpp>

#include <functional>
#include <memory>

namespace berth {

/// What a training step of a pipeline does besides its passes.
struct pipeline_options {
  berth::trace* trace = nullptr;
  /// Is given each stage's backward pass of the last micro-batch, and must call it. After those
  /// passes the gradients are final, so reducing them over ranks can start.
  std::function<void(const std::function<void()>& pass)> around_final_backward{};
};

namespace detail {

using erased_value = std::shared_ptr<const void>;

/// With a plain function as its deleter, all types share one instantiation of the shared pointer.
template <class T>
erased_value erase_value(T value) {
  const void* owned = std::make_unique<T>(std::move(value)).release();
  return {owned, +[](const void* erased) { delete static_cast<const T*>(erased); }};
}

/// What a stage has returned.
struct stage_result {
  stage_result() = default;
  [[gnu::noinline]] explicit stage_result(const variable& only) : tensors{only} {}
  stage_result(stage_result&&) noexcept = default;
  stage_result& operator=(stage_result&&) noexcept = default;
  [[gnu::noinline]] ~stage_result() = default;

  std::vector<variable> tensors;
  erased_value whole;  ///< null if it is a single tensor
};

/// Plain functions, since `std::function` would cost dozens of instantiations for every stage.
struct erased_stage {
  device& (*place)();
  double cost;
  erased_value stage;
  /// Moves the batch to the stage; null if it needs no move.
  erased_value (*fetch)(const void* batch);
  stage_result (*call)(const void* stage, const stage_result& input, const void* batch);
};

}  // namespace detail
}  // namespace berth
