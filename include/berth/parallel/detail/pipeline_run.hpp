// One run of a pipeline over its micro-batches, with the stages' types erased.
//
// A micro-batch has one graph across all stages. Nodes are numbered as they are made, so a stage's
// backward pass is that of the nodes from the number at which its forward pass began. Gradients for
// earlier nodes wait, however many tensors lead there.
#pragma once

#include <berth/ops/transfer.hpp>
#include <berth/parallel/detail/last_stage.hpp>
#include <berth/parallel/detail/schedule.hpp>
#include <berth/parallel/stage.hpp>
#include <berth/tensor/detail/graph.hpp>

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
  [[gnu::noinline]] std::vector<stage_result> run(bool train) {
    const recording_scope scope(train);
    if (options_.trace != nullptr) options_.trace->runs_.emplace_back();
    for (const scheduled_pass& pass : schedule(estimates_, flights_.size(), train)) {
      flight& current = flights_[pass.micro_batch];
      if (!pass.backward || current.parts[pass.stage].tracked) run_pass(current, pass, train);
      if (pass.backward && pass.stage == 0) add_all(shared_, std::exchange(current.gradients, {}));
    }
    if (!shared_.empty()) final_backward([&] { backward(shared_, 0); });
    std::vector<stage_result> results;
    results.reserve(flights_.size());
    for (flight& each : flights_) results.push_back(std::move(each.result));
    return results;
  }

 private:
  /// A stage's part of a micro-batch's graph.
  struct part {
    u64 first_node;
    bool tracked;  ///< whether any of its results needs a gradient
  };

  struct flight {
    std::vector<erased_value> batches;  ///< as each stage takes it
    stage_result result;                ///< of the latest stage
    std::vector<part> parts;
    pending_gradients gradients;
  };

  void run_pass(flight& current, const scheduled_pass& pass, bool train) {
    device& place = *places_[pass.stage];
    event begin;
    if (options_.trace != nullptr) {
      await_inputs(current, pass.backward, place);
      begin = place.record(lane::compute, /*timed=*/true);
    }
    const auto back = [&] { backward(current.gradients, current.parts[pass.stage].first_node); };
    if (!pass.backward)
      forward(current, pass, train);
    else if (&current == &flights_.back())
      final_backward(back);
    else
      back();
    if (!begin) return;
    options_.trace->runs_.back().push_back(
        {&place,
         text(pass.backward ? "backward " : "forward ", pass.micro_batch, ", stage ", pass.stage),
         begin, place.record(lane::compute, /*timed=*/true)});
  }

  /// Waiting for a copy is not work, so a traced pass begins after it.
  static void await_inputs(const flight& current, bool backward, const device& place) {
    const auto await = [&](const array& input) {
      if (input && &input.place() == &place) input.read();
    };
    if (backward) {
      for (const auto& [order, waiting] : current.gradients) await(waiting.second);
    } else {
      for (const variable& input : current.result.tensors) await(input.value);
    }
  }

  void final_backward(const std::function<void()>& pass) const {
    if (options_.around_final_backward)
      options_.around_final_backward(pass);
    else
      pass();
  }

  void forward(flight& current, const scheduled_pass& pass, bool train) {
    const scoped_value stamp(micro_batch_stamp::current(), {id_, pass.micro_batch});
    const u64 first_node = next_moment();
    for (std::size_t s = starts_[pass.stage]; s < starts_[pass.stage + 1]; ++s) {
      const erased_stage& next = (*stages_)[s];
      const scoped_value last(in_last_stage(), s + 1 == stages_->size());
      current.result = next.call(next.stage.get(), current.result,
                                 std::exchange(current.batches[s], nullptr).get());
    }
    std::vector<variable>& results = current.result.tensors;
    current.parts.push_back({first_node, std::any_of(results.begin(), results.end(),
                                                     [](const auto& x) { return x.origin; })});
    if (train && pass.stage + 1 == places_.size()) start_from_loss(current, results[0]);
  }

  static void start_from_loss(flight& current, variable& loss) {
    require(loss.value.elements() == 1, "pipeline: the last stage gave shape ", loss.value.extents,
            ", not a loss of one element");
    // The gradient of a loss is 1 on either side of a transfer, so it needs no copy.
    std::shared_ptr<node> end = std::exchange(loss.origin, nullptr);
    while (end && end->transfer && end->backward) end = end->inputs[0];
    require(end != nullptr, "pipeline: the loss depends on nothing trainable");
    add_pending(current.gradients, end, filled(*end->place, end->type, end->extents, 1.0F));
  }

  static void add_all(pending_gradients& pending, pending_gradients more) {
    for (auto& [order, waiting] : more)
      add_pending(pending, waiting.first, std::move(waiting.second));
  }

  /// Runs the nodes from `first_node` on, and then the transfers that fed them. So a gradient is
  /// sent as soon as it is there, and not from wherever this device's queue stands when the earlier
  /// stage's turn comes. A transfer that something else still holds may get more, and has to wait.
  static void backward(pending_gradients& pending, u64 first_node) {
    propagate_pending(pending, nullptr, first_node);
    for (auto next = pending.begin(); next != pending.end();) {
      const u64 order = next->first;
      const std::shared_ptr<node>& owner = next->second.first;
      if (owner->transfer && owner.use_count() == 1) {
        pending_gradients alone;
        alone.insert(pending.extract(next));
        propagate_pending(alone, nullptr, order);
        add_all(pending, std::move(alone));
      }
      next = pending.upper_bound(order);
    }
  }

  const std::vector<erased_stage>* stages_;
  pipeline_options options_;
  u64 id_ = next_moment();  ///< any number that no other run has
  std::vector<device*> places_;
  std::vector<stage_estimate> estimates_;
  std::vector<std::size_t> starts_;
  std::vector<flight> flights_;
  /// For nodes that are older than the micro-batches, and may serve them all, such as a weight that
  /// was copied to another device once for the step. Their backward pass runs once, on the sum.
  pending_gradients shared_;
};

}  // namespace berth::detail
