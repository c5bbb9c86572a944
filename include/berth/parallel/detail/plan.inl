// The search for a pipeline partition, and its printed table.
#pragma once

#include <berth/detail/backend/cpu/machine.hpp>
#include <berth/detail/backend/device.hpp>
#include <berth/parallel/detail/schedule.hpp>
#include <berth/parallel/plan.hpp>

#include <cmath>
#include <numeric>

namespace berth {
namespace detail {

/// The first `left` columns are aligned left, and the others right.
BERTH_LAZY inline std::string in_columns(const std::vector<std::vector<std::string>>& rows,
                                         std::size_t left) {
  std::vector<std::size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (std::size_t c = 0; c < row.size(); ++c) widths[c] = std::max(widths[c], row[c].size());
  }
  std::string out;
  for (const auto& row : rows) {
    for (std::size_t c = 0; c < row.size(); ++c) {
      const std::string gap(widths[c] - row[c].size(), ' ');
      out += text(c < left ? row[c] + gap : gap + row[c], c + 1 < row.size() ? "  " : "\n");
    }
  }
  return out;
}

class split_planner {
 public:
  split_planner(const model_cost& model, const std::vector<plan_device>& devices)
      : model_(&model), devices_(&devices), blocks_(model.blocks.size()) {}

  BERTH_LAZY split_plan plan(const std::vector<i64>& counts) const {
    split_plan out;
    std::size_t first = 0;
    for (std::size_t d = 0; d < counts.size(); ++d) {
      const auto count = static_cast<std::size_t>(counts[d]);
      const bool shard = model_->head_shard.has_value(), both = shard && model_->tied;
      out.devices.push_back({(*devices_)[d], d == 0 || both, has_head(d) || shard,
                             static_cast<i64>(first), counts[d], loads(d, first)[count],
                             d == 0 && model_->tower, shard, both});
      first += count;
    }
    out.group = model_->group;
    out.host.name = "the host's memory for offloading";
    out.host.limit = std::ranges::min(*devices_, {}, &plan_device::host_limit).host_limit;
    for (const planned_device& each : out.devices) {
      out.host.cost.weights += each.cost.host_weights;
      out.host.cost.activations += each.cost.host_activations;
      if (each.in_host_memory) out.host.limit -= std::min(out.host.limit, each.cost.bytes());
    }
    return out;
  }

  BERTH_LAZY std::vector<i64> sequential() const {
    std::vector<i64> counts;
    std::size_t first = 0;
    for (std::size_t d = 0; d < devices_->size(); ++d) {
      const auto options = loads(d, first);
      std::size_t count = blocks_ - first;
      while (d + 1 < devices_->size() && count > 0 && options[count].bytes() > (*devices_)[d].limit)
        --count;
      counts.push_back(static_cast<i64>(count));
      first += count;
    }
    return counts;
  }

  using scoring = std::function<double(const part_cost& load, std::size_t limit)>;

  /// The split whose highest score is lowest, and among those the one with the most even scores.
  std::vector<i64> best(const scoring& score) const {
    const double highest = search(score, [](double a, double b) { return std::max(a, b); }).first;
    return search(score, [=](double sum, double x) { return x > highest ? HUGE_VAL : sum + x * x; })
        .second;
  }

 private:
  bool head_is_first() const { return model_->tied && !model_->head_shard; }
  bool has_head(std::size_t d) const { return d == (head_is_first() ? 0 : devices_->size() - 1); }
  std::size_t passed_to(std::size_t block) const {
    const auto& all = model_->passed;
    return all.empty() ? 0 : all[std::min(block, all.size() - 1)];
  }

  /// The load of device `d` with 0, 1, 2, ... blocks from `first` on.
  BERTH_LAZY std::vector<part_cost> loads(std::size_t d, std::size_t first) const {
    const bool split = devices_->size() > 1;
    const bool returns = split && head_is_first();  // the head is then a stage of its own
    const std::size_t parts = model_->micro_batches, group = model_->group;
    const std::size_t in_flight =
        std::min(parts, group * (model_->head_shard
                                     ? max_in_flight_interlaced(d, devices_->size())
                                     : max_in_flight(d, devices_->size() + (returns ? 1 : 0))));
    // Inputs and gradients can arrive before the stage is ready for them.
    const std::size_t waiting =
        split ? std::min(parts, in_flight + group * (returns && d == 0 ? 2 : 1)) : 0;
    part_cost sum = model_->each_device;
    const std::size_t received = d > 0 ? passed_to(first) : 0;
    sum.activations += received;
    if (d == 0) sum += model_->embedding;
    if (d == 0) sum += model_->tower.value_or(part_cost{});
    std::vector<part_cost> out;
    std::size_t most_passed = 0;
    for (std::size_t next = first; next <= blocks_; ++next) {
      most_passed = std::max(most_passed, passed_to(next));
      part_cost& load = out.emplace_back(sum);
      load.activations =
          in_flight * sum.activations + waiting * model_->boundary + parts * model_->side_bytes;
      // Of the other tensors, the next input, and the gradients for this backward pass and the
      // next.
      load.activations += std::min(parts - in_flight, group) * received +
                          (split ? std::min(parts, 2 * group) * passed_to(next) : 0);
      // What the last block adds to them is sent on, and no later block here keeps it.
      if (next > first && passed_to(next) > passed_to(next - 1))
        load.activations -=
            (in_flight - std::min(in_flight, group)) * (passed_to(next) - passed_to(next - 1));
      if (has_head(d)) load += model_->head;
      if (model_->head_shard) load += *model_->head_shard;
      // The terms of a sharded lookup.
      if (model_->head_shard && model_->tied && d == 0)
        load.activations += devices_->size() * model_->boundary;
      // The rest of a group waits between two steps, or at the head, which may be a stage itself.
      const std::size_t between = 2 * (model_->boundary + most_passed);
      const std::size_t at_head = has_head(d) ? model_->head.activations : 0;
      load.activations += (group - 1) * (returns ? between + at_head : std::max(between, at_head));
      load.host_activations *= in_flight;
      // Both passes copy. Even a copy that is hidden takes some of the memory's bandwidth.
      const std::size_t copied =
          std::max(sum.host_weights, sum.gathered) / group + sum.host_activations;
      const double copies = 2 * model_->copy_time * static_cast<double>(copied);
      load.time = std::max(load.time, copies) + copies / 20;
      if (next < blocks_) sum += model_->blocks[next];
    }
    return out;
  }

  /// Dynamic programming over the number of blocks that the devices so far hold.
  BERTH_LAZY std::pair<double, std::vector<i64>> search(
      const scoring& score, const std::function<double(double, double)>& combine) const {
    std::vector<std::pair<double, std::vector<i64>>> reached{{0, {}}};
    for (std::size_t d = 0; d < devices_->size(); ++d) {
      decltype(reached) next(blocks_ + 1);
      for (std::size_t first = 0; first < reached.size(); ++first) {
        const auto options = loads(d, first);
        for (std::size_t count = 0; count < options.size(); ++count) {
          const double value =
              combine(reached[first].first, score(options[count], (*devices_)[d].limit));
          auto& known = next[first + count];
          if (!known.second.empty() && known.first <= value) continue;
          known = {value, reached[first].second};
          known.second.push_back(static_cast<i64>(count));
        }
      }
      reached = std::move(next);
    }
    return reached.back();
  }

  const model_cost* model_;
  const std::vector<plan_device>* devices_;
  std::size_t blocks_;
};

BERTH_OUT_OF_LINE std::vector<plan_device> plan_devices_of(const std::vector<device*>& places,
                                                           const std::vector<std::size_t>& limits) {
  require(limits.size() <= 1 || limits.size() == places.size(), "plan_devices: there are ",
          limits.size(), " limits for ", places.size(), " devices; give one, or one for each");
  std::vector<plan_device> out;
  for (device* place : places) {
    const std::size_t available = place->available();
    std::size_t whole = place->capacity(), share = available;
    // In host memory, `available` is already one device's share.
    if (!place->backend().host_memory) {
      whole = place->tuning().plannable(available);
      share =
          whole / static_cast<std::size_t>(std::ranges::count(places, place->id(), &device::id));
    }
    out.push_back({place->name(),
                   limits.empty() ? share : std::min(whole, limits[out.size() % limits.size()]),
                   pinnable_memory(), place->backend().host_memory});
  }
  return out;
}

BERTH_LAZY inline split_plan plan_with_its_group(const model_cost& model,
                                                 const std::vector<plan_device>& devices,
                                                 const split_choice& choice) {
  const split_planner planner(model, devices);
  if (const auto* counts = std::get_if<std::vector<i64>>(&choice)) {
    const i64 blocks = std::ssize(model.blocks);
    require(counts->size() == devices.size(), "plan_split: the split has ", counts->size(),
            " parts for ", devices.size(), " devices; give one count for each");
    for (const i64 count : *counts) {
      require(count >= 0 && count <= blocks, "plan_split: a device cannot have ", count,
              " of the model's ", blocks, " blocks");
    }
    const i64 total = std::accumulate(counts->begin(), counts->end(), i64{0});
    require(total == blocks, "plan_split: the split has ", total, " blocks, but the model has ",
            blocks);
    return planner.plan(*counts);
  }
  split_plan closest = planner.plan(planner.best([](const part_cost& load, std::size_t limit) {
    return static_cast<double>(load.bytes() - std::min(load.bytes(), limit));
  }));
  if (!closest.fits()) return closest;
  const split_policy policy = std::get<split_policy>(choice);
  if (policy == split_policy::sequential) return planner.plan(planner.sequential());
  return planner.plan(planner.best([policy](const part_cost& load, std::size_t limit) {
    if (load.bytes() > limit) return HUGE_VAL;
    const auto bytes = static_cast<double>(load.bytes());
    // Among equal times, the fewer bytes win.
    return policy == split_policy::balanced ? bytes : load.time * (1 + 1e-9 * std::log1p(bytes));
  }));
}

}  // namespace detail

BERTH_OUT_OF_LINE split_plan plan_split(const model_cost& model,
                                        const std::vector<plan_device>& devices,
                                        const split_choice& choice) {
  detail::require(!devices.empty() && model.micro_batches > 0,
                  "plan_split: there must be at least one device and one micro-batch");
  model_cost trial = model;
  // With fewer groups than devices, some of those would always be idle.
  trial.group =
      std::max<std::size_t>(std::min(model.group, model.micro_batches / devices.size()), 1);
  for (;; trial.group = (trial.group + 1) / 2) {
    split_plan plan = detail::plan_with_its_group(trial, devices, choice);
    if (plan.fits() || trial.group == 1) return plan;
  }
}

BERTH_OUT_OF_LINE std::string to_string(const split_plan& plan) {
  using detail::text;
  part_cost all;
  for (const planned_device& each : plan.devices) all += each.cost;
  using column = std::pair<const char*, std::size_t part_cost::*>;
  std::vector<column> columns{
      {"weights", &part_cost::weights},     {"gradients", &part_cost::gradients},
      {"optimizer", &part_cost::optimizer}, {"activations", &part_cost::activations},
      {"cache", &part_cost::cache},         {"scratch", &part_cost::scratch}};
  if (all.slots > 0) columns.insert(columns.begin() + 1, {"streamed", &part_cost::slots});
  // Training has no cache, and generation none of the three before it.
  std::erase_if(columns, [&](const column& each) {
    return all.*each.second == 0 && (all.cache > 0 || each.second == &part_cost::cache);
  });
  std::vector<std::vector<std::string>> rows{{"device", "holds"}};
  for (const column& each : columns) rows[0].emplace_back(each.first);
  rows[0].insert(rows[0].end(), {"total", "limit", "time"});
  for (const planned_device& each : plan.devices) {
    std::string holds = each.blocks == 0   ? "no block"
                        : each.blocks == 1 ? text("block ", each.first_block)
                                           : text("blocks ", each.first_block, "-",
                                                  each.first_block + each.blocks - 1);
    holds = text(each.tower ? "tower, " : "",
                 each.embedding_shard ? "embedding shard, " : (each.embedding ? "embedding, " : ""),
                 holds, each.head_shard ? ", head shard" : (each.head ? ", head" : ""));
    auto& row = rows.emplace_back(std::vector{each.name, holds});
    const part_cost& cost = each.cost;
    for (const column& shown : columns) row.push_back(format_bytes(cost.*shown.second));
    row.push_back(format_bytes(cost.bytes()));
    row.push_back(each.limit == plan_device{}.limit ? "none" : format_bytes(each.limit));
    row.push_back(text(std::lround(all.time > 0 ? 100 * cost.time / all.time : 0), "%"));
  }
  std::string out = detail::in_columns(rows, 2);
  if (const planned_device& host = plan.host; host.cost.bytes() > 0) {
    out += text(
        "offloaded to the host: ", format_bytes(host.cost.weights), " of weights and ",
        format_bytes(host.cost.activations), " of activations",
        host.limit == plan_device{}.limit ? "" : ", with a limit of " + format_bytes(host.limit),
        "\n");
  }
  if (plan.group > 1) out += text(plan.group, " micro-batches pass each block together\n");
  return out;
}

}  // namespace berth
