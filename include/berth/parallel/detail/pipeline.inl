// One 1F1B run of a pipeline over its micro-batches, with the stages' types erased.
//
// A micro-batch has one graph across all stages. Nodes are numbered as they are made, so a stage's
// backward pass is that of the nodes from the number at which its forward pass began. Gradients for
// earlier nodes wait, however many tensors lead there.
#pragma once

#include <berth/ops/transfer.hpp>
#include <berth/parallel/detail/schedule.hpp>
#include <berth/parallel/pipeline.hpp>
#include <berth/tensor/detail/graph.hpp>

#include <cmath>
#include <span>

namespace berth::detail {

class pipeline_run {
 public:
  BERTH_LAZY pipeline_run(const std::vector<erased_stage>& stages,
                          const std::vector<const void*>& batches, pipeline_options options,
                          bool train)
      : stages_(&stages),
        options_(std::move(options)),
        trains_(train),
        micro_batches_(batches.size()) {
    // Copy the batches to their stages first: later, the copies would queue behind compute.
    for (std::size_t m = 0; m < batches.size(); ++m) {
      for (const erased_stage& stage : stages) {
        micro_batches_[m].batches.push_back(stage.fetch != nullptr
                                                ? stage.fetch(batches[m])
                                                : erased_value(erased_value(), batches[m]));
      }
    }
    // Adjacent stages on one device are scheduled as one stage, of which they are the steps.
    for (std::size_t s = 0; s < stages.size(); ++s) {
      const bool after_collective = s > 0 && estimates_.back().collective;
      if (after_collective
              ? s == 1
              : s == 0 || stages[s].collective || places_.back() != &stages[s].place()) {
        places_.push_back(&stages[s].place());
        estimates_.push_back({places_.back(), {}, stages[s].collective});
        starts_.push_back(s);
        steps_.emplace_back();
      }
      steps_.back().push_back({costs_of(s), stages[s].backward_pieces});
      estimates_.back().costs += steps_.back().back().costs;
      group_ = std::max(group_, std::min(stages[s].group, batches.size()));
    }
  }

  /// Each micro-batch's result.
  BERTH_LAZY [[gnu::noinline]] std::vector<stage_result> run() {
    const recording_scope scope(trains_);
    if (options_.trace != nullptr) options_.trace->runs_.emplace_back();
    const std::size_t count = micro_batches_.size(), groups = (count + group_ - 1) / group_;
    const std::vector<submission> order =
        in_groups(submissions(schedule_1f1b(estimates_, groups, trains_), steps_), group_, count);
    for (std::size_t next = 0; next < order.size();) {
      const submission& step = order[next];
      if (step.backward && step.micro_batch + 1 == micro_batches_.size() && !skipped(step))
        next += submit_final_backward(std::span(order).subspan(next));
      else
        submit(order[next++]);
    }
    if (!shared_.empty()) final_backward([&] { backward(shared_, 0); });
    std::vector<stage_result> results;
    results.reserve(micro_batches_.size());
    for (micro_batch_state& each : micro_batches_) results.push_back(std::move(each.result));
    return results;
  }

 private:
  /// The sequence numbers of the nodes that a step's forward pass made.
  struct node_range {
    u64 first, end;
  };

  struct micro_batch_state {
    std::vector<erased_value> batches;  ///< as each step takes it
    stage_result result;                ///< of the latest step
    std::vector<node_range> nodes;      ///< of each step
    std::vector<bool> tracked;          ///< whether any result of a stage needs a gradient
    pending_gradients gradients;
    std::vector<std::pair<device*, event>> pass_begins;  ///< for the trace
  };

  /// The mean over the micro-batches.
  BERTH_LAZY pass_costs costs_of(std::size_t index) const {
    const erased_stage& stage = (*stages_)[index];
    require(stage.cost >= 0 && std::isfinite(stage.cost), "pipeline: the cost of stage ", index,
            " is ", stage.cost, ", not a finite time of at least 0");
    if (stage.costs_for == nullptr || micro_batches_.empty()) return {stage.cost};
    pass_costs sum;
    for (const micro_batch_state& each : micro_batches_)
      sum += stage.costs_for(stage.stage.get(), each.batches[index].get());
    const auto count = static_cast<double>(micro_batches_.size());
    return {sum.forward / count, sum.backward / count};
  }

  /// `pass` starts with the first step of a backward pass of the last micro-batch. Those passes
  /// never overlap, so each goes to `around_final_backward` whole, with the other devices' steps
  /// that fall within it. Returns how many steps that is.
  BERTH_LAZY std::size_t submit_final_backward(std::span<const submission> pass) {
    const auto end = std::ranges::find_if(pass, [&](const submission& each) {
      return each.last && each.micro_batch == pass[0].micro_batch;
    });
    pass = {pass.begin(), end + 1};
    final_backward([&] {
      for (const submission& each : pass) submit(each);
    });
    return pass.size();
  }

  BERTH_LAZY bool skipped(const submission& step) const {
    return step.backward && !micro_batches_[step.micro_batch].tracked[step.stage];
  }

  BERTH_LAZY void submit(const submission& step) {
    micro_batch_state& current = micro_batches_[step.micro_batch];
    if (!skipped(step)) run_step(current, step);
    if (step.backward && step.last && step.stage == 0)
      add_all(shared_, std::exchange(current.gradients, {}));
  }

  BERTH_LAZY void run_step(micro_batch_state& current, const submission& step) {
    // A group's passes interleave, so the trace shows them as one.
    const std::size_t lowest = step.micro_batch / group_ * group_;
    const std::size_t highest = std::min(lowest + group_, micro_batches_.size()) - 1;
    if (options_.trace != nullptr && step.first && step.micro_batch == lowest)
      begin_tracing(current, step);
    const std::size_t index = starts_[step.stage] + step.step;
    if (!step.backward)
      forward(current, step, index);
    else if (step.last)
      backward(current.gradients, current.nodes[index].first);
    else
      propagate_pending(current.gradients, nullptr, oldest_node(current.nodes[index], step));
    if (options_.trace == nullptr || !step.last || step.micro_batch != highest) return;
    for (auto& [place, begin] : std::exchange(micro_batches_[lowest].pass_begins, {})) {
      options_.trace->runs_.back().push_back(
          {place,
           text(step.backward ? "backward " : "forward ", lowest < highest ? text(lowest, "-") : "",
                highest, ", stage ", step.stage),
           std::move(begin), place->record(stream_kind::compute, /*timed=*/true)});
    }
  }

  BERTH_LAZY void begin_tracing(micro_batch_state& current, const submission& step) const {
    for (std::size_t s = 0; s < places_.size(); ++s) {
      device* place = places_[s];
      const bool known = std::ranges::any_of(current.pass_begins,
                                             [&](const auto& each) { return each.first == place; });
      if (known || (s != step.stage && !estimates_[step.stage].collective)) continue;
      await_inputs(current, step.backward, *place);
      current.pass_begins.emplace_back(place, place->record(stream_kind::compute, /*timed=*/true));
    }
  }

  /// The pieces of a step share its nodes' numbers evenly.
  u64 oldest_node(const node_range& nodes, const submission& piece) const {
    const std::size_t pieces = steps_[piece.stage][piece.step].backward_pieces;
    return nodes.first + (nodes.end - nodes.first) * piece.pieces_left / pieces;
  }

  /// Waiting for a copy is not work, so a traced pass begins after it.
  BERTH_LAZY static void await_inputs(const micro_batch_state& current, bool backward,
                                      const device& place) {
    const auto await = [&](const array& input) {
      if (input && &input.place() == &place) input.read_unchecked();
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

  BERTH_LAZY void forward(micro_batch_state& current, const submission& step, std::size_t index) {
    const scoped_value stamp(pass_context::current().micro_batch, {id_, step.micro_batch});
    const bool ends = index + 1 == stages_->size();
    const scoped_value last(pass_context::current().last_stage, ends);
    const u64 first_node = next_moment();
    const erased_stage& next = (*stages_)[index];
    current.result = next.call(next.stage.get(), current.result,
                               std::exchange(current.batches[index], nullptr).get());
    current.nodes.push_back({first_node, next_moment()});
    if (!step.last) return;
    std::vector<variable>& results = current.result.tensors;
    current.tracked.push_back(
        std::ranges::any_of(results, [](const variable& x) { return x.origin != nullptr; }));
    if (trains_ && ends) start_from_loss(current, results[0]);
  }

  static void start_from_loss(micro_batch_state& current, variable& loss) {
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
  /// sent as soon as it is ready, and not behind work queued before the earlier stage's backward
  /// pass. A transfer with other users may still receive gradients, and has to wait.
  BERTH_LAZY static void backward(pending_gradients& pending, u64 first_node) {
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
  bool trains_;
  std::size_t group_ = 1;
  u64 id_ = next_moment();  ///< unique to this run
  std::vector<device*> places_;
  std::vector<stage_estimate> estimates_;
  std::vector<std::size_t> starts_;  ///< each stage's first entry of `stages_`
  std::vector<std::vector<step_estimate>> steps_;
  std::vector<micro_batch_state> micro_batches_;
  /// For nodes that are older than the micro-batches, and may serve them all, such as a weight that
  /// was copied to another device once for the step. Their backward pass runs once, on the sum.
  pending_gradients shared_;
};

BERTH_OUT_OF_LINE stage_list::stage_list(const stage_list& earlier, erased_stage last)
    : stages(earlier.stages) {
  stages.push_back(std::move(last));
}

BERTH_OUT_OF_LINE std::vector<stage_result> stage_list::run(const std::vector<const void*>& batches,
                                                            const pipeline_options& options,
                                                            bool train) const {
  return pipeline_run(stages, batches, options, train).run();
}

BERTH_OUT_OF_LINE array total_of(device& place, const std::vector<stage_result>& losses) {
  array total = filled(place, dtype::f32, {}, 0.0F);
  for (const stage_result& loss : losses)
    map_into(total, formula::add, total, reshaped(loss.tensors[0].value, {}));
  return total;
}

}  // namespace berth::detail
