// One run of a pipeline over its micro-batches, with the stages' types erased.
#pragma once

#include <berth/ops/transfer.hpp>
#include <berth/parallel/detail/last_stage.hpp>
#include <berth/parallel/schedule.hpp>
#include <berth/parallel/stage.hpp>
#include <berth/tensor/graph.hpp>

#include <cmath>

namespace berth::detail {

class pipeline_run {
 public:
  pipeline_run(const std::vector<erased_stage>& stages, const std::vector<const void*>& batches,
               pipeline_options options)
      : stages_(&stages), options_(std::move(options)), flights_(batches.size()) {
    // Neighbours on one device are scheduled as one stage.
    for (std::size_t s = 0; s < stages.size(); ++s) {
      require(stages[s].cost >= 0 && std::isfinite(stages[s].cost), "pipeline: the cost of stage ",
              s, " is ", stages[s].cost, ", not a finite time of at least 0");
      if (s == 0 || places_.back() != &stages[s].place()) {
        places_.push_back(&stages[s].place());
        estimates_.push_back({places_.back(), 0});
        starts_.push_back(s);
      }
      estimates_.back().cost += stages[s].cost;
    }
    starts_.push_back(stages.size());
    // Side tensors travel first: later, their copies would queue behind their source's work.
    for (std::size_t m = 0; m < batches.size(); ++m) {
      for (const erased_stage& stage : stages) {
        flights_[m].batches.push_back(stage.fetch != nullptr
                                          ? stage.fetch(batches[m])
                                          : erased_value(erased_value(), batches[m]));
      }
    }
  }

  /// Each micro-batch's result.
  [[gnu::noinline]] std::vector<array> run(bool train) {
    const recording_scope scope(train);
    if (options_.trace != nullptr) options_.trace->runs_.emplace_back();
    for (const scheduled_pass& pass : schedule(estimates_, flights_.size(), train)) {
      flight& current = flights_[pass.micro_batch];
      if (pass.backward && !current.ends[pass.stage]) continue;
      device& place = *places_[pass.stage];
      event begin;
      if (options_.trace != nullptr) {
        // Waiting for a copy is not work.
        (pass.backward ? current.gradient : current.value.value).read();
        begin = place.record(lane::compute, true);
      }
      if (!pass.backward)
        forward(current, pass.stage, train);
      else if (options_.around_final_backward && &current == &flights_.back())
        options_.around_final_backward([&] { backward(current, pass.stage); });
      else
        backward(current, pass.stage);
      if (!begin) continue;
      options_.trace->runs_.back().push_back(
          {&place,
           text(pass.backward ? "backward " : "forward ", pass.micro_batch, ", stage ", pass.stage),
           begin, place.record(lane::compute, true)});
    }
    std::vector<array> results;
    results.reserve(flights_.size());
    for (const flight& each : flights_) results.push_back(each.value.value);
    return results;
  }

 private:
  struct flight {
    std::vector<erased_value> batches;  ///< as each stage takes it
    variable value;
    std::vector<std::shared_ptr<node>> ends;  ///< of each stage's part of the graph
    array gradient;
  };

  void forward(flight& current, std::size_t stage, bool train) {
    for (std::size_t s = starts_[stage]; s < starts_[stage + 1]; ++s) {
      const erased_stage& next = (*stages_)[s];
      const scoped_value last(in_last_stage(), s + 1 == stages_->size());
      current.value = next.call(next.stage.get(), current.value,
                                std::exchange(current.batches[s], nullptr).get());
    }
    // The stage ends before its last transfer. The next stage's backward then sends the gradient as
    // soon as it has it, and not from wherever its queue stands when this stage's turn comes.
    std::shared_ptr<node> end = current.value.origin;
    while (end && std::string_view(end->name) == transfer_name) end = end->inputs[0];
    current.ends.push_back(end);
    if (!train || stage + 1 < places_.size()) return;
    require(current.value.value.elements() == 1, "pipeline: the last stage gave shape ",
            current.value.value.extents, ", not a loss of one element");
    require(end != nullptr, "pipeline: the loss depends on nothing trainable");
    current.value.origin = nullptr;
    current.gradient = filled(*end->place, end->type, end->extents, 1.0F);
  }

  static void backward(flight& current, std::size_t stage) {
    const auto end = std::exchange(current.ends[stage], nullptr);
    if (!current.gradient) return;
    current.gradient = propagate(end, std::move(current.gradient),
                                 stage == 0 ? nullptr : current.ends[stage - 1].get());
  }

  const std::vector<erased_stage>* stages_;
  pipeline_options options_;
  std::vector<device*> places_;
  std::vector<stage_estimate> estimates_;
  std::vector<std::size_t> starts_;
  std::vector<flight> flights_;
};

}  // namespace berth::detail
