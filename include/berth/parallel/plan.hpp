// Which of a model's blocks go on which device of a pipeline.
#pragma once

#include <berth/parallel/schedule.hpp>
#include <berth/tensor/binding.hpp>

#include <cmath>
#include <numeric>
#include <variant>

namespace berth {

/// What a block, or an end of the model, costs. Sizes are in bytes.
struct part_cost {
  std::size_t weights = 0, gradients = 0, optimizer = 0;
  std::size_t activations = 0;  ///< kept for each micro-batch until its backward pass
  std::size_t scratch = 0;      ///< needed only while this part runs
  double time = 0;              ///< forward and backward, in any unit

  /// Both parts on one device, where they run in turn.
  part_cost& operator+=(const part_cost& other) {
    weights += other.weights;
    gradients += other.gradients;
    optimizer += other.optimizer;
    activations += other.activations;
    scratch = std::max(scratch, other.scratch);
    time += other.time;
    return *this;
  }

  std::size_t bytes() const { return weights + gradients + optimizer + activations + scratch; }
};

struct model_cost {
  part_cost embedding{};  ///< on the first device
  std::vector<part_cost> blocks{};
  part_cost head{};            ///< on the last device
  bool tied = false;           ///< the head is on the first device instead
  part_cost each_device{};     ///< whatever else sits on it
  std::size_t boundary = 0;    ///< the bytes that one stage hands to the next
  std::size_t side_bytes = 0;  ///< a micro-batch's side tensors, on each device for a whole step
  std::size_t micro_batches = 1;
};

struct plan_device {
  std::string name;
  std::size_t limit = std::numeric_limits<std::size_t>::max();
};

enum class split_policy : std::uint8_t {
  fastest,    ///< the busiest device has as little work as the limits allow
  balanced,   ///< the fullest device has as few bytes as the limits allow
  sequential  ///< each device is filled to its limit in turn
};

/// A policy, or the number of blocks on each device.
using split_choice = std::variant<split_policy, std::vector<std::int64_t>>;

struct planned_device : plan_device {
  bool embedding = false, head = false;
  std::int64_t first_block = 0, blocks = 0;
  part_cost cost{};  ///< with the activations of all micro-batches in flight

  std::size_t shortfall() const { return cost.bytes() - std::min(cost.bytes(), limit); }
};

struct split_plan {
  std::vector<planned_device> devices;

  /// The device that is furthest above its limit.
  const planned_device& tightest() const {
    detail::require(!devices.empty(), "split_plan: it has no device; get one from plan_split");
    return *std::ranges::max_element(devices, {}, &planned_device::shortfall);
  }
  bool fits() const { return tightest().shortfall() == 0; }

  /// The blocks on each device. Throws `out_of_memory`, with the shortfall, unless they fit.
  std::vector<std::int64_t> blocks() const {
    const planned_device& worst = tightest();
    detail::require<out_of_memory>(fits(), "the model does not fit: ", worst.name, " needs ",
                                   format_bytes(worst.cost.bytes()), ", which is ",
                                   format_bytes(worst.shortfall()), " more than its limit of ",
                                   format_bytes(worst.limit));
    std::vector<std::int64_t> counts;
    counts.reserve(devices.size());
    for (const planned_device& each : devices) counts.push_back(each.blocks);
    return counts;
  }
};

namespace detail {

/// The first `left` columns are aligned left, and the others right.
inline std::string in_columns(const std::vector<std::vector<std::string>>& rows, std::size_t left) {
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

  split_plan plan(const std::vector<i64>& counts) const {
    split_plan out;
    std::size_t first = 0;
    for (std::size_t d = 0; d < counts.size(); ++d) {
      const auto count = static_cast<std::size_t>(counts[d]);
      out.devices.push_back({(*devices_)[d], d == 0, has_head(d), static_cast<i64>(first),
                             counts[d], loads(d, first)[count]});
      first += count;
    }
    return out;
  }

  std::vector<i64> sequential() const {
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
  bool has_head(std::size_t d) const { return d == (model_->tied ? 0 : devices_->size() - 1); }

  /// What device `d` bears with 0, 1, 2, ... blocks from `first` on.
  std::vector<part_cost> loads(std::size_t d, std::size_t first) const {
    const bool split = devices_->size() > 1;
    const bool returns = split && model_->tied;  // the head is then a stage of its own
    const std::size_t parts = model_->micro_batches;
    const std::size_t in_flight =
        std::min(parts, most_in_flight(d, devices_->size() + (returns ? 1 : 0)));
    // Inputs and gradients can arrive before their turn.
    const std::size_t waiting =
        split ? std::min(parts, in_flight + (returns && d == 0 ? 2 : 1)) : 0;
    part_cost sum = model_->each_device;
    if (d == 0) sum += model_->embedding;
    std::vector<part_cost> out;
    for (std::size_t next = first; next <= blocks_; ++next) {
      part_cost& load = out.emplace_back(sum);
      load.activations =
          in_flight * sum.activations + waiting * model_->boundary + parts * model_->side_bytes;
      if (has_head(d)) load += model_->head;
      if (next < blocks_) sum += model_->blocks[next];
    }
    return out;
  }

  /// Dynamic programming over the number of blocks that the devices so far hold.
  std::pair<double, std::vector<i64>> search(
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

[[gnu::noinline]] inline std::vector<plan_device> plan_devices_of(
    const std::vector<device*>& places, const std::vector<std::size_t>& limits) {
  require(limits.size() <= 1 || limits.size() == places.size(), "plan_devices: there are ",
          limits.size(), " limits for ", places.size(), " devices; give one, or one for each");
  std::vector<plan_device> out;
  for (device* place : places) {
    // Libraries and the pool's gaps need room on a card that no tensor accounts for.
    const std::size_t available = place->available();
    const std::size_t reserve = std::min(available / 16, std::size_t{1} << 30);
    const std::size_t whole = place->is_cpu() ? place->capacity() : available - reserve;
    const auto sharers =
        static_cast<std::size_t>(std::ranges::count(places, place->id(), &device::id));
    const std::size_t share = place->is_cpu() ? available : whole / sharers;
    out.push_back({place->name(),
                   limits.empty() ? share : std::min(whole, limits[out.size() % limits.size()])});
  }
  return out;
}

}  // namespace detail

/// The devices with what each has available now. Tags on one card, and CPU devices, get even
/// shares. `limits` has one value for all or one for each, and counts up to what is there.
template <Device... D>
std::vector<plan_device> plan_devices(const std::vector<std::size_t>& limits = {}) {
  return detail::plan_devices_of({&detail::device_for<D>()...}, limits);
}

/// Gives each device a run of consecutive blocks, which may be empty. If a policy finds no split
/// that fits, the result is the one with the least shortfall. Throws if given counts do not add up.
inline split_plan plan_split(const model_cost& model, const std::vector<plan_device>& devices,
                             const split_choice& choice = split_policy::fastest) {
  using namespace detail;
  require(!devices.empty() && model.micro_batches > 0,
          "plan_split: there must be at least one device and one micro-batch");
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

/// The plan as a table, with a line for each device.
inline std::string to_string(const split_plan& plan) {
  using detail::text;
  std::vector<std::vector<std::string>> rows{{"device", "holds", "weights", "gradients",
                                              "optimizer", "activations", "scratch", "total",
                                              "limit", "time"}};
  double time = 0;
  for (const planned_device& each : plan.devices) time += each.cost.time;
  for (const planned_device& each : plan.devices) {
    std::string holds = each.blocks == 0   ? "no block"
                        : each.blocks == 1 ? text("block ", each.first_block)
                                           : text("blocks ", each.first_block, "-",
                                                  each.first_block + each.blocks - 1);
    holds = text(each.embedding ? "embedding, " : "", holds, each.head ? ", head" : "");
    auto& row = rows.emplace_back(std::vector{each.name, holds});
    const part_cost& cost = each.cost;
    for (const std::size_t bytes : {cost.weights, cost.gradients, cost.optimizer, cost.activations,
                                    cost.scratch, cost.bytes()})
      row.push_back(format_bytes(bytes));
    row.push_back(each.limit == plan_device{}.limit ? "none" : format_bytes(each.limit));
    row.push_back(text(std::lround(time > 0 ? 100 * cost.time / time : 0), "%"));
  }
  return detail::in_columns(rows, 2);
}

}  // namespace berth
