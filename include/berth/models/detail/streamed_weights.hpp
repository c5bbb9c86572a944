// Weights that are on their device only around their block's passes. A device has two slots: one
// for the block that runs, and one for the block that is prefetched meanwhile. A block stays until
// its slot is needed, so consecutive passes of one block fetch it once.
#pragma once

#include <berth/models/detail/block_weights.hpp>
#include <berth/nn/detail/weight_manager.hpp>

namespace berth::detail {

/// A derived class says where the weights come from. The order of its `fetch` calls depends only on
/// the order of the passes, so ranks that run the same passes agree on it.
class streamed_weights : public weight_manager {
 public:
  static constexpr std::size_t slots = 2;

  /// Lets consecutive blocks of one device share the slots, and prefetch each other.
  static void link(const std::vector<std::shared_ptr<streamed_weights>>& blocks) {
    const auto all = std::make_shared<sequence>();
    for (const auto& block : blocks) {
      block->sequence_ = all;
      block->index_ = all->blocks.size();
      all->blocks.push_back(block);
    }
  }

  void acquire(pass_direction pass) override {
    const std::scoped_lock lock(sequence_->mutex);
    // A slot serves all micro-batches.
    const scoped_value shared(pass_context::current().micro_batch, {});
    const std::shared_ptr<streamed_weights> next = sequence_->blocks[following(pass)].lock();
    for (const auto& each : sequence_->blocks) {
      const auto other = each.lock();
      if (other && other.get() != this && other != next) other->drop();
    }
    prefetch();
    if (!bound_) weights_.bind(flat_);
    bound_ = true;
    if (next) next->prefetch();
    ++users_;
  }

  void release(pass_direction /*pass*/) noexcept override {
    const std::scoped_lock lock(sequence_->mutex);
    --users_;
  }

 protected:
  /// The derived class must leave `weights()` unbound, as `block_weights::take` does.
  explicit streamed_weights(block_weights weights) : weights_(std::move(weights)) {}

  block_weights& weights() { return weights_; }

  /// Starts to fill a new flat buffer, on any stream, and leaves that event in its storage.
  /// Allocate it on the compute stream and let the other stream wait for that: the slot that was
  /// just freed is then reused, however far the host runs ahead.
  virtual array fetch() = 0;

  /// Frees the slot, unless a pass is using it.
  void drop() {
    if (users_ > 0 || !flat_) return;
    weights_.unbind();
    bound_ = false;
    flat_ = {};
  }

 private:
  struct sequence {
    std::mutex mutex;
    std::vector<std::weak_ptr<streamed_weights>> blocks;
  };

  /// The block that most likely runs next. Training turns around at both ends.
  std::size_t following(pass_direction pass) const {
    const std::size_t last = sequence_->blocks.size() - 1;
    if (last == 0) return 0;
    if (pass == pass_direction::backward) return index_ > 0 ? index_ - 1 : 1;
    if (index_ < last) return index_ + 1;
    return recording() ? last - 1 : 0;
  }

  void prefetch() {
    if (!flat_) flat_ = fetch();
  }

  block_weights weights_;
  std::shared_ptr<sequence> sequence_;
  std::size_t index_ = 0;
  array flat_;  ///< absent unless the block has a slot
  bool bound_ = false;
  int users_ = 0;
};

}  // namespace berth::detail
