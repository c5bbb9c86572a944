// The search for the fastest settings that fit, among those that the user has left open.
#pragma once

#include <berth/train/detail/job_state.hpp>

#include <bit>
#include <deque>

namespace berth::detail {

/// Tries mixes of settings on the job itself, so that it serves any `job_planner`. The job keeps
/// the chosen ones until `undo`.
class plan_search {
 public:
  plan_search(job_state& job, dtype type, device_kind kind, std::vector<plan_device> devices)
      : job_(job),
        type_(type),
        kind_(kind),
        devices_(std::move(devices)),
        given_micro_batches_(job.options.micro_batches),
        given_group_(job.model.offload.group) {
    const plan_choices& may = job.options.automatic;
    const setting_names& names = job.options.names;
    const auto offer = [&](bool allowed, bool& setting, std::string name) {
      if (allowed && !setting) switches_.push_back({&setting, std::move(name)});
    };
    offer(may.split_head && devices_.size() > 1, job.model.split_head, names.split_head);
    first_saver_ = switches_.size();
    offer(may.recompute, job.model.recompute, names.recompute);
    offer(may.sharding && job.launch.size > 1, job.options.shard_optimizer, names.shard_optimizer);
    offer(may.sharding && job.launch.size > 1, job.model.shard_weights, names.shard_weights);
    // A CPU device would offload to its own memory.
    const bool offloads = may.offloading && kind == device_kind::gpu;
    offer(offloads && !job.model.full, job.model.offload.weights, names.offload + " weights");
    offer(offloads && (may.recompute || job.model.recompute), job.model.offload.activations,
          names.offload + " activations");
  }

  /// The fastest plan that fits, or else the closest. Mixes with fewer switches come first. Those
  /// that only save memory add time, so a mix bounds the time of all that extend it.
  split_plan run() {
    std::deque<std::pair<unsigned, double>> open{{0, 0}};
    if (first_saver_ > 0) open.emplace_back(1, 0);
    for (; !open.empty(); open.pop_front()) {
      const auto [switches, least_time] = open.front();
      if (!may_beat_best(least_time)) continue;
      const double bound = try_micro_batches(switches);
      const auto used = static_cast<std::size_t>(std::bit_width(switches));
      for (std::size_t i = std::max(first_saver_, used); i < switches_.size(); ++i)
        open.emplace_back(switches | 1U << i, bound * least_gain);
    }
    return evaluate(best_.chosen).plan;
  }

  /// The chosen settings by their names, or nothing if the defaults have won.
  std::string choices() const {
    std::string words;
    if (best_.chosen.micro_batches)
      words = text(" ", job_.options.names.micro_batches, " ", job_.micro_batches);
    return (words + switch_names()).erase(0, 1);
  }

  /// Those besides the micro-batches, each after a space.
  std::string switch_names() const {
    std::string words;
    for (std::size_t i = 0; i < switches_.size(); ++i)
      words += (best_.chosen.switches >> i & 1) != 0 ? " " + switches_[i].name : "";
    return words;
  }

  void undo() const { apply({}); }

 private:
  /// The times are estimates, so each change from the defaults must gain this factor.
  static constexpr double least_gain = 1.05;

  struct plan_switch {
    bool* setting;
    std::string name;
  };

  struct mix {
    unsigned switches = 0;  ///< a bit for each of `switches_`
    std::optional<i64> micro_batches{};
    bool needed = false;  ///< the default number does not fit, so this one need gain nothing

    bool for_speed() const { return micro_batches && !needed; }
  };

  struct outcome {
    mix chosen{};
    split_plan plan{};
    std::size_t shortfall = std::numeric_limits<std::size_t>::max();
    double time = HUGE_VAL, unlimited_time = HUGE_VAL;  ///< the second with any amount of memory
  };

  bool may_beat_best(double time) const {
    return time < (best_.shortfall == 0 ? best_.time : HUGE_VAL);
  }

  void apply(const mix& chosen) const {
    for (std::size_t i = 0; i < switches_.size(); ++i)
      *switches_[i].setting = (chosen.switches >> i & 1) != 0;
    job_.options.micro_batches = chosen.micro_batches ? chosen.micro_batches : given_micro_batches_;
    job_.model.offload.group = given_group_;
  }

  /// A plan's times are those of the largest micro-batch, so this gives the time for each token.
  double time_of(const split_plan& plan, const mix& chosen) const {
    double sum = 0, longest = 0;
    for (const planned_device& each : plan.devices) {
      sum += each.cost.time;
      longest = std::max(longest, each.cost.time);
    }
    const auto parts = static_cast<double>(job_.micro_batches);
    const auto largest = static_cast<double>(job_.attention.tokens);
    const int changes = std::popcount(chosen.switches) + (chosen.for_speed() ? 1 : 0);
    // Reading the weights makes a micro-batch as slow as so many more tokens would.
    const double overhead_tokens = kind_ == device_kind::gpu ? 256 : 32;
    return (sum + (parts - 1) * longest) / (parts * largest) *
           (1 + overhead_tokens / std::min(largest, step_tokens_ / parts)) *
           std::pow(least_gain, changes);
  }

  outcome evaluate(const mix& chosen) {
    apply(chosen);
    const model_cost costs =
        job_.with_reference_copy(job_.planner->costs(job_, type_, kind_, devices_.size()));
    if (step_tokens_ == 0)
      step_tokens_ =
          static_cast<double>(job_.micro_batches) * static_cast<double>(job_.attention.tokens);
    const split_plan plan = plan_split(costs, devices_, job_.options.split);
    const split_plan roomy =
        plan_split(costs, std::vector<plan_device>(devices_.size()), job_.options.split);
    return {chosen, plan, plan.tightest().shortfall(), time_of(plan, chosen),
            time_of(roomy, chosen)};
  }

  /// Evaluates a mix, and keeps it if it is the best so far.
  outcome consider(const mix& chosen) {
    outcome found = evaluate(chosen);
    if (std::pair(found.shortfall, found.time) < std::pair(best_.shortfall, best_.time) ||
        best_.plan.devices.empty())
      best_ = found;
    return found;
  }

  /// Doubles the micro-batches while that may help. Returns the least time without memory limits.
  double try_micro_batches(unsigned switches) {
    outcome latest;
    try {
      latest = consider({switches});
    } catch (const usage_error&) {
      if (switches == 0) throw;
      return HUGE_VAL;  // one of them cannot serve this job
    }
    double bound = latest.unlimited_time;
    if (given_micro_batches_) return bound;
    auto parts = static_cast<i64>(job_.micro_batches);
    // The planner caps the number, and the most need the least memory.
    const bool needed = latest.shortfall > 0;
    if (needed && consider({switches, std::numeric_limits<i64>::max(), true}).shortfall > 0)
      return devices_.size() > 1 ? bound / 2 : bound;  // the bubble was at most half of the time
    for (bool gains = devices_.size() > 1;
         gains || (latest.shortfall > 0 && may_beat_best(latest.unlimited_time));) {
      const double before =
          latest.unlimited_time * (needed || latest.chosen.micro_batches ? 1 : least_gain);
      latest = consider({switches, 2 * parts, needed});
      if (std::cmp_equal(job_.micro_batches, parts)) break;
      parts = static_cast<i64>(job_.micro_batches);
      gains = latest.unlimited_time < before;
      bound = std::min(bound, latest.unlimited_time);
    }
    return bound;
  }

  job_state& job_;
  dtype type_;
  device_kind kind_;
  std::vector<plan_device> devices_;
  std::optional<i64> given_micro_batches_;
  std::size_t given_group_;
  std::vector<plan_switch> switches_;
  std::size_t first_saver_ = 0;  ///< the switches from here on only save memory
  double step_tokens_ = 0;       ///< at most, on one rank
  outcome best_;
};

}  // namespace berth::detail
