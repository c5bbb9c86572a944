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

/// A block's input between its forward and its backward pass. It leaves while the block runs, and
/// returns during the backward pass of the block after it.
class offloaded_input {
 public:
  /// Without a `pool`, x stays on its device. `earlier` is the input of the block before.
  offloaded_input(const array& x, std::shared_ptr<pinned_pool> pool,
                  std::weak_ptr<offloaded_input> earlier)
      : on_device_(pool ? array{} : x), earlier_(std::move(earlier)) {
    if (pool) host_.emplace(x, std::move(pool));
  }

  /// Call it once the block's forward pass is queued.
  void await_store() {
    if (host_) host_->await_store();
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
  std::weak_ptr<offloaded_input> earlier_;
};

}  // namespace berth::detail
