// Pipeline parallelism: a model split into stages, which run micro-batches on the 1F1B schedule.
#pragma once

#include <berth/ops/transfer.hpp>
#include <berth/parallel/detail/stage_erasure.hpp>
#include <berth/parallel/trace.hpp>
#include <functional>

namespace berth {

/// Options of a pipeline's run.
struct pipeline_options {
  berth::trace* trace = nullptr;
  /// A hook around each stage's backward pass of the last micro-batch; it must call `pass`.
  /// Gradients are final after those passes, so their all-reduce can start. `pass` also submits the
  /// work that other devices do meanwhile. It is not called with sharded weights.
  std::function<void(const std::function<void()>& pass)> around_final_backward{};
};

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

  /// Runs forward and backward in 1F1B order, accumulates the parameters' gradients, and returns
  /// the sum of the micro-batches' losses. No more micro-batches than stages are in flight. Does
  /// not wait.
  auto train(const std::vector<Batch>& micro_batches, const pipeline_options& options = {}) const {
    static_assert(Tensor<Output>, "to train, the last stage adds its losses into one tensor");
    using D = detail::home_of<Output>;
    return detail::access::make<float, D>(
        detail::total_of(detail::device_for<D>(), run(micro_batches, options, /*train=*/true)));
  }

  /// Runs forward only, recording nothing, and returns each micro-batch's result. Does not wait.
  std::vector<Output> forward(const std::vector<Batch>& micro_batches,
                              const pipeline_options& options = {}) const {
    std::vector<Output> results;
    for (detail::stage_result& result : run(micro_batches, options, /*train=*/false)) {
      for (detail::variable& each : result.tensors) each.origin = nullptr;
      results.push_back(detail::typed_result<Output>(result));
    }
    return results;
  }

 private:
  template <class, class>
  friend class pipeline;
  friend struct detail::access;

  explicit pipeline(const detail::stage_list& list) : list_(list) {}
  const detail::stage_list& erased() const { return list_; }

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
#include <berth/parallel/detail/pipeline.inl>
#endif
