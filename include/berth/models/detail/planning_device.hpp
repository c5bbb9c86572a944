// The dry device on which the planner runs a block. All of a block's memory grows with the tokens,
// except attention's: that depends on how they are cut into rows, and no one way is the worst. So
// here attention takes the most that any rows could.
#pragma once

#include <berth/models/detail/dry_device.hpp>
#include <berth/nn/detail/blocked_attention.hpp>
#include <berth/nn/detail/flash_attention.hpp>
#include <berth/nn/detail/fused_attention.hpp>

namespace berth::detail {

class planning_device final : public dry_device {
 public:
  /// Without a `longest_row`, the rows are as they come, and the longest so far counts for memory.
  planning_device(device_kind kind, std::optional<i64> longest_row)
      : dry_device(kind),
        longest_(larger<i64>(longest_row.value_or(1), 1)),
        learns_longest_(!longest_row),
        has_library_(backend_of(kind).open_attention != nullptr) {
    own_record.own_attention = [](const attention_arrays& data, const attention_rule& rule,
                                  i64 longest) -> std::shared_ptr<attention_kernel> {
      auto& place = static_cast<planning_device&>(data.q.place());
      if (!place.learns_longest_) longest = place.longest_;
      place.longest_ = larger(place.longest_, longest);
      return std::make_shared<worst_attention>(place, rule, longest);
    };
  }

 private:
  class worst_attention final : public attention_kernel {
   public:
    worst_attention(planning_device& place, const attention_rule& rule, i64 longest)
        : place_(&place), rule_(rule), length_(longest) {}

    void forward(const attention_arrays& data) override {
      kept_ = take(flash() ? flash_attention::most_kept(data)
                           : data.q.extents[0] * i64{sizeof(sequence_span)} +
                                 (fused(data) ? fused_attention::most_kept(data) : 0));
      count(data, 2);
    }

    void backward(const attention_arrays& data) override { count(data, 5); }

   private:
    bool flash() const { return place_->tuning().attention.flash; }

    /// A library may decline at any time, and leave the work to the blocked path.
    bool fused(const attention_arrays& data) const {
      return place_->has_library_ && data.q.type != dtype::f32;
    }

    array take(i64 bytes) const { return detail::allocate(*place_, dtype::u8, {bytes}); }

    void count(const attention_arrays& data, int products) const {
      take(larger((flash() ? flash_attention::most_scratch : blocked_attention::most_scratch)(
                      data, place_->longest_),
                  fused(data) ? fused_attention::most_scratch(data) : 0));
      const auto length = static_cast<double>(length_);
      const double window =
          rule_.window > 0 ? std::min(static_cast<double>(rule_.window), length) : length;
      const double seen = (rule_.causal ? 1 : 2) * window * (1 - window / length / 2);
      place_->multiply_adds += products * seen * static_cast<double>(data.q.elements());
    }

    planning_device* place_;
    attention_rule rule_;
    i64 length_;  ///< of the rows, for the time
    array kept_;
  };

  i64 longest_;
  bool learns_longest_, has_library_;
};

}  // namespace berth::detail
