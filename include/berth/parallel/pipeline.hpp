// A model split into stages, whose devices work on different micro-batches at the same time.
#pragma once

#include <berth/ops/detail/walk.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/parallel/stage.hpp>

namespace berth {
namespace detail {

/// The advice if `Given` is on another device than one of the `Parts`.
template <class Given, class... Parts>
struct part_advice {};
template <class Given, class... Parts>
  requires requires { typename advice<Given, Parts...>; }
struct part_advice<Given, Parts...> {
  using type = advice<Given, Parts...>;
};

template <class Given, class Function>
struct argument_advice {};
template <class Given, class Result, class Class, class... Arguments>
struct argument_advice<Given, Result (Class::*)(Arguments...) const>
    : part_advice<Given, Arguments...> {};

/// A stage's device shows in its arguments, or else in its type.
template <class Given, class Stage>
struct input_advice : part_advice<Given, Stage> {};
template <class Given, class Stage>
  requires requires { &Stage::operator(); }
struct input_advice<Given, Stage> : argument_advice<Given, decltype(&Stage::operator())> {};

template <class Stage, class Input, class Batch>
concept TakesMovedBatch =
    std::invocable<const Stage&, const Input&, const rebound<Batch, home_of<Input>>&>;

/// The batch as a later stage gets it. One that shows no device to `device_of` may stay as it is.
template <class Stage, class Input, class Batch>
using batch_for =
    std::conditional_t<TakesMovedBatch<Stage, Input, Batch> || !std::is_void_v<device_of<Batch>>,
                       rebound<Batch, home_of<Input>>, Batch>;

/// A stage is called with its input and the batch, or with its input alone.
template <class Stage, class Input, class Batch>
concept TakesBatch =
    !std::is_void_v<Input> &&
    std::invocable<const Stage&, const Input&, const batch_for<Stage, Input, Batch>&>;

template <class Stage, class Input, class Batch>
concept StageFor = (std::is_void_v<Input> && std::invocable<const Stage&, const Batch&>) ||
                   TakesBatch<Stage, Input, Batch> || std::invocable<const Stage&, const Input&>;

template <class Stage, class Input, class Batch>
auto find_stage_output() {
  if constexpr (std::is_void_v<Input>)
    return std::invoke_result<const Stage&, const Batch&>{};
  else if constexpr (TakesBatch<Stage, Input, Batch>)
    return std::invoke_result<const Stage&, const Input&, const batch_for<Stage, Input, Batch>&>{};
  else
    return std::invoke_result<const Stage&, const Input&>{};
}

template <class Stage, class Input, class Batch>
using stage_output =
    std::remove_cvref_t<typename decltype(find_stage_output<Stage, Input, Batch>())::type>;

template <class Stage, class Input, class Batch>
using stage_advice =
    typename input_advice<std::conditional_t<std::is_void_v<Input>, Batch, Input>, Stage>::type;

/// `fits` if each stage takes what the one before gives; `type` is the advice for the first that
/// does not.
template <class Batch, class Input, class... Stages>
struct stage_chain {
  static constexpr bool fits = sizeof...(Stages) == 0;
};
template <class Batch, class Input, class Stage, class... Rest>
  requires StageFor<Stage, Input, Batch>
struct stage_chain<Batch, Input, Stage, Rest...>
    : stage_chain<Batch, stage_output<Stage, Input, Batch>, Rest...> {};
template <class Batch, class Input, class Stage, class... Rest>
  requires(!StageFor<Stage, Input, Batch>) &&
          requires { typename stage_advice<Stage, Input, Batch>; }
struct stage_chain<Batch, Input, Stage, Rest...> {
  static constexpr bool fits = false;
  using type = stage_advice<Stage, Input, Batch>;
};

template <class Batch, class D>
erased_value fetch_batch(const void* batch) {
  return erase_value(transfer<D>(*static_cast<const Batch*>(batch)));
}

struct tensor_gatherer : walker {
  template <class X>
  static constexpr bool takes = Resident<X>;

  template <class X>
  void take(const std::string& path, const X& x) {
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
  erased_stage out{&device_for<D>, 1, nullptr, nullptr, &call_stage<Stage, Input, Batch>};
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

/// Out of line, so that typed code stays small.
struct stage_list {
  stage_list() = default;
  [[gnu::noinline]] stage_list(const stage_list&) = default;
  stage_list(const stage_list& earlier, erased_stage last);
  stage_list& operator=(const stage_list&) = default;
  [[gnu::noinline]] ~stage_list() = default;

  /// Each micro-batch's result.
  std::vector<stage_result> run(const std::vector<const void*>& batches,
                                const pipeline_options& options, bool train) const;

  std::vector<erased_stage> stages;
};

/// Added only now: a device that waited for each loss as it came would fall out of step.
array total_of(device& place, const std::vector<stage_result>& losses);

}  // namespace detail

/// Stages that lead from a `Batch`, a struct of one micro-batch's tensors, to an `Output`.
///
/// The first stage is called with the batch. Each returns a tensor or a struct of tensors, and the
/// next runs on the device of that, so a stage ends with a `transfer` to the next one's device. It
/// is called with that result, and with the batch if it takes one: on its own device, or as it is
/// if the batch's devices are fixed. A stage may have a member `cost`, its time relative to the
/// others', which improves the order on a device with several stages.
template <class Batch, class Output = void>
class pipeline {
 public:
  pipeline() = default;

  /// This pipeline and one more stage, which is copied.
  template <detail::StageFor<Output, Batch> Stage>
  pipeline<Batch, detail::stage_output<Stage, Output, Batch>> then(Stage stage) const {
    return {list_, detail::erase_stage<Output, Batch>(std::move(stage))};
  }

  template <class Stage, class Fix = typename detail::stage_chain<Batch, Output, Stage>::type>
  void then(const Stage&) const = delete;

  /// Runs forward and backward, adds to the parameters' gradients, and returns the sum of the
  /// micro-batches' losses. At most as many micro-batches as there are stages are under way at a
  /// time. Does not wait.
  auto train(const std::vector<Batch>& micro_batches, const pipeline_options& options = {}) const {
    static_assert(Tensor<Output>, "to train, the last stage adds its losses into one tensor");
    using D = detail::home_of<Output>;
    return detail::access::make<float, D>(
        detail::total_of(detail::device_for<D>(), run(micro_batches, options, true)));
  }

  /// Runs forward only, recording nothing, and returns each micro-batch's result. Does not wait.
  std::vector<Output> forward(const std::vector<Batch>& micro_batches,
                              const pipeline_options& options = {}) const {
    std::vector<Output> results;
    for (detail::stage_result& result : run(micro_batches, options, false)) {
      for (detail::variable& each : result.tensors) each.origin = nullptr;
      results.push_back(detail::typed_result<Output>(result));
    }
    return results;
  }

 private:
  template <class, class>
  friend class pipeline;

  pipeline(const detail::stage_list& earlier, detail::erased_stage last)
      : list_(earlier, std::move(last)) {}

  std::vector<detail::stage_result> run(const std::vector<Batch>& micro_batches,
                                        const pipeline_options& options, bool train) const {
    std::vector<const void*> batches;
    batches.reserve(micro_batches.size());
    for (const Batch& batch : micro_batches) batches.push_back(&batch);
    return list_.run(batches, options, train);
  }

  detail::stage_list list_;
};

namespace detail {

template <class Pipeline, class... Stages>
auto extended(const Pipeline& start, const Stages&... stages) {
  if constexpr (sizeof...(Stages) == 0)
    return start;
  else
    return [&](const auto& first, const auto&... rest) {
      return extended(start.then(first), rest...);
    }(stages...);
}

}  // namespace detail

/// The pipeline of a Hana tuple of stages. Does not compile if a stage's input is on another device
/// than the tensor that it would be given.
template <class Batch, class... Stages>
  requires(sizeof...(Stages) > 0 && detail::stage_chain<Batch, void, Stages...>::fits)
auto make_pipeline(const boost::hana::tuple<Stages...>& stages) {
  return boost::hana::unpack(
      stages, [](const auto&... each) { return detail::extended(pipeline<Batch>{}, each...); });
}

template <class Batch, class... Stages,
          class Fix = typename detail::stage_chain<Batch, void, Stages...>::type>
void make_pipeline(const boost::hana::tuple<Stages...>&) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/impl/pipeline.hpp>
#endif
