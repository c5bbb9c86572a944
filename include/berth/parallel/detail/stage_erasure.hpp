// A pipeline's stages with their types erased, and the conversions from and to typed ones.
#pragma once

#include <berth/ops/detail/walk.hpp>
#include <berth/parallel/detail/schedule.hpp>
#include <berth/parallel/detail/stage_types.hpp>

namespace berth {
struct pipeline_options;
}

namespace berth::detail {

using erased_value = std::shared_ptr<const void>;

/// With a plain function as its deleter, all types share one instantiation of the shared pointer.
template <class T>
erased_value erase_value(T value) {
  const void* owned = std::make_unique<T>(std::move(value)).release();
  return {owned, +[](const void* erased) { delete static_cast<const T*>(erased); }};
}

/// A stage's output.
struct stage_result {
  stage_result() = default;
  BERTH_LAZY [[gnu::noinline]] explicit stage_result(const variable& only) : tensors{only} {}
  stage_result(stage_result&&) noexcept = default;
  stage_result& operator=(stage_result&&) noexcept = default;
  [[gnu::noinline]] ~stage_result() = default;

  std::vector<variable> tensors;
  erased_value whole;  ///< a struct that was returned, or what the next step needs besides
};

/// Plain functions, since `std::function` would cost dozens of instantiations for every stage.
struct erased_stage {
  device& (*place)();
  double cost;
  erased_value stage;
  /// Moves the batch to the stage; null if it needs no move.
  erased_value (*fetch)(const void* batch);
  stage_result (*call)(const void* stage, const stage_result& input, const void* batch);
  /// Takes the place of `cost` where that depends on the batch, which it gets as `call` does.
  pass_costs (*costs_for)(const void* stage, const void* batch) = nullptr;
  std::size_t backward_pieces = 1;  ///< see `step_estimate`
  /// It runs on all of the pipeline's devices at once. It is the first stage, or else the stages
  /// after it are scheduled as its parts.
  bool collective = false;
  std::size_t group = 1;  ///< see `in_groups`; a pipeline takes the largest of its stages'
};

/// Out of line, so that typed code stays small.
struct stage_list {
  stage_list() = default;
  [[gnu::noinline]] stage_list(const stage_list&) = default;
  BERTH_LAZY stage_list(const stage_list& earlier, erased_stage last);
  stage_list& operator=(const stage_list&) = default;
  [[gnu::noinline]] ~stage_list() = default;

  /// Each micro-batch's result.
  BERTH_LAZY std::vector<stage_result> run(const std::vector<const void*>& batches,
                                           const pipeline_options& options, bool train) const;

  std::vector<erased_stage> stages;
};

/// Sums the losses after the run: waiting for each as it came would stall the schedule.
BERTH_LAZY array total_of(device& place, const std::vector<stage_result>& losses);

template <class Batch, class D>
erased_value fetch_batch(const void* batch) {
  return erase_value(transfer<D>(*static_cast<const Batch*>(batch)));
}

struct tensor_gatherer : walker {
  template <class X>
  static constexpr bool takes = Resident<X>;

  template <class X>
  void take(const std::string& path, const X& x) {
    static_assert(!Distributed<X>,
                  "a stage is on one device, so call join_on or sum_on on what it returns");
    if constexpr (Tensor<X>) {
      found.push_back(access::raw(x));
    } else if constexpr (requires { x.plain(); }) {
      if (!x.is_quantized()) take(path, x.plain());
    }
  }

  std::vector<variable> found;
};

template <class Output>
stage_result erase_result(Output&& output) {
  if constexpr (Tensor<Output>) {
    return stage_result(access::of(output));
  } else {
    tensor_gatherer gatherer;
    walk(gatherer, {}, std::as_const(output));
    stage_result result;
    result.tensors = std::move(gatherer.found);
    result.whole = erase_value(std::forward<Output>(output));
    return result;
  }
}

template <class Output>
decltype(auto) typed_result(const stage_result& result) {
  if constexpr (Tensor<Output>)
    return access::make<typename Output::value_type, typename Output::device_type>(
        result.tensors[0]);
  else
    return *static_cast<const Output*>(result.whole.get());
}

template <class Stage, class Input, class Batch>
stage_result call_stage(const void* erased, const stage_result& input, const void* batch) {
  const auto& stage = *static_cast<const Stage*>(erased);
  if constexpr (std::is_void_v<Input>) {
    return erase_result(stage(*static_cast<const Batch*>(batch)));
  } else {
    const Input& x = typed_result<Input>(input);
    if constexpr (TakesBatch<Stage, Input, Batch>)
      return erase_result(stage(x, *static_cast<const batch_for<Stage, Input, Batch>*>(batch)));
    else
      return erase_result(stage(x));
  }
}

template <class Input, class Batch, class Stage>
erased_stage erase_stage(Stage stage) {
  using output = stage_output<Stage, Input, Batch>;
  static_assert(Device<home_of<output>>, "a stage returns a tensor, or a struct of tensors");
  using D = typename first_device<home_of<Input>, home_of<Batch>, home_of<output>>::type;
  erased_stage out{.place = &device_for<D>,
                   .cost = 1,
                   .stage = nullptr,
                   .fetch = nullptr,
                   .call = &call_stage<Stage, Input, Batch>};
  if constexpr (requires { stage.cost(); })
    out.cost = stage.cost();
  else if constexpr (requires { stage.cost; })
    out.cost = stage.cost;
  if constexpr (TakesBatch<Stage, Input, Batch>) {
    if constexpr (!std::is_same_v<batch_for<Stage, Input, Batch>, Batch>)
      out.fetch = &fetch_batch<Batch, D>;
  }
  out.stage = erase_value(std::move(stage));
  return out;
}

template <class Pipeline, class... Stages>
auto extended(const Pipeline& start, const Stages&... stages) {
  if constexpr (sizeof...(Stages) == 0)
    return start;
  else
    return [&](const auto& first, const auto&... rest) {
      return extended(start.then(first), rest...);
    }(stages...);
}

}  // namespace berth::detail
