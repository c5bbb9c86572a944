// Whether a pipeline's stage takes what the one before it gives, and the advice if it does not.
#pragma once

#include <berth/ops/transfer.hpp>

namespace berth::detail {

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

}  // namespace berth::detail
