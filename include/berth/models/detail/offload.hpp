// Keeping a block's frozen weights, and its checkpointed input, in host memory.
#pragma once

#include <berth/detail/backend/host_copy.hpp>
#include <berth/models/detail/streamed_weights.hpp>

namespace berth::detail {

class offloaded_weights final : public streamed_weights {
 public:
  explicit offloaded_weights(block_weights own)
      : streamed_weights(std::move(own)), host_(weights().take()) {}

 private:
  array fetch() override { return host_.fetch(); }

  host_copy host_;
};

/// A block's input between its forward and its backward pass. It leaves while the block and the
/// next one run, and returns during that one's backward pass.
class offloaded_input {
 public:
  /// Without a `pool`, x stays on its device. `earlier` is the input of the block before.
  offloaded_input(const array& x, std::shared_ptr<pinned_pool> pool,
                  std::weak_ptr<offloaded_input> earlier)
      : on_device_(pool ? array{} : x), leaving_(pool ? x : array{}), earlier_(std::move(earlier)) {
    if (pool) host_.emplace(x, std::move(pool));
  }

  /// Frees the input of the block before. Call it once this block's forward pass is queued: that
  /// input's copy may have had to wait behind this block's weights.
  void release_earlier() const {
    const auto earlier = earlier_.lock();
    if (!earlier || !earlier->host_) return;
    earlier->host_->await_store();
    earlier->leaving_ = {};
  }

  array take() {
    prefetch();
    if (const auto earlier = earlier_.lock()) earlier->prefetch();
    return on_device_.take();
  }

 private:
  void prefetch() {
    if (host_) on_device_ = host_->fetch();
    host_.reset();
  }

  std::optional<host_copy> host_;
  saved on_device_;
  array leaving_;
  std::weak_ptr<offloaded_input> earlier_;
};

}  // namespace berth::detail
