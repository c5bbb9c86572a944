// Weights that are sharded over the ranks need the same collectives in the same order on each, but
// a rank's graph depends on its data, and it may have no data at all. So the pipeline's schedule,
// which all ranks share, says when to gather and to reduce them.
#pragma once

#include <berth/detail/backend/device.hpp>

namespace berth::detail {

/// A part of a model whose weights all ranks gather together.
class collective_weights {
 public:
  virtual ~collective_weights() = default;

  /// Called before each step that uses the part. Only a step that `reads` finds the weights.
  virtual void enter(bool backward, bool reads) = 0;
  /// The device goes on to other parts. Starts the reduce-scatter of any gradients.
  virtual void leave() = 0;
  /// Adds the result of that to the shards' gradients.
  virtual void settle() = 0;
  /// Frees the gathered weights, which an optimizer's step would outdate.
  virtual void discard() = 0;
};

struct stage_weights {
  std::shared_ptr<collective_weights> part;
  bool read_in_backward = true;
};

/// Tracks the parts that each device is at, during one run of a pipeline. A part's reduce-scatter
/// overlaps the work of the part after it.
class lockstep {
 public:
  BERTH_LAZY void enter(const device& place, const std::vector<stage_weights>& next,
                        bool backward) {
    if (next.empty()) return;
    auto own = std::ranges::find(devices_, &place, &position::place);
    if (own == devices_.end()) own = devices_.insert(own, {&place});
    if (own->parts != &next) move_on(*own, &next);
    for (const stage_weights& each : next)
      each.part->enter(backward, !backward || each.read_in_backward);
  }

  /// Completes the shards' gradients.
  BERTH_LAZY void finish() {
    for (position& each : devices_) move_on(each, nullptr);
    for (position& each : devices_) move_on(each, nullptr);
  }

 private:
  struct position {
    const device* place;
    const std::vector<stage_weights>* parts = nullptr;
    std::vector<collective_weights*> left{};
  };

  BERTH_LAZY static void move_on(position& now, const std::vector<stage_weights>* next) {
    for (collective_weights* each : std::exchange(now.left, {})) each->settle();
    const std::vector<stage_weights>* parts = std::exchange(now.parts, next);
    if (parts == nullptr) return;
    for (const stage_weights& each : *parts) {
      if (next != nullptr && std::ranges::count(*next, each.part, &stage_weights::part) > 0)
        continue;
      each.part->leave();
      now.left.push_back(each.part.get());
    }
  }

  std::vector<position> devices_;  ///< in the order of their first use, which all ranks share
};

}  // namespace berth::detail
