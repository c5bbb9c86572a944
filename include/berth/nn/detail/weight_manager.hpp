// A block acquires its weights for a pass, and releases them.
//
// Layers hold views of their weights' storage, and never ask where the contents are between passes.
// A manager that shards weights, or keeps them on the host, calls `storage::restore` and fills the
// memory when it acquires, and `storage::evict` when it releases. That serves plain weights and
// quantized codes alike; each GEMM then dequantizes its own operand (`projection_weights`).
#pragma once

#include <berth/tensor/detail/graph.hpp>
#include <berth/tensor/tensor.hpp>

namespace berth::detail {

enum class pass_direction : std::uint8_t { forward, backward };

/// Holds one block's weights. Resident weights have no manager. A pipeline may acquire them for one
/// micro-batch before it has released them for another, so a manager counts its users.
class weight_manager {
 public:
  virtual ~weight_manager() = default;
  /// Work that is queued afterwards finds the weights on their device.
  virtual void acquire(pass_direction pass) = 0;
  /// All of the pass is queued; after a backward pass, that includes the weights' gradients.
  virtual void release(pass_direction pass) noexcept = 0;
};

/// Keeps a block's weights acquired for its forward pass, until the end of the scope.
class weight_lease {
 public:
  BERTH_LAZY explicit weight_lease(std::shared_ptr<weight_manager> manager) {
    if (!manager) return;
    manager->acquire(pass_direction::forward);
    pass_ = std::make_shared<backward_pass>(std::move(manager));
  }
  weight_lease(const weight_lease&) = delete;
  weight_lease& operator=(const weight_lease&) = delete;
  ~weight_lease() {
    if (pass_) pass_->manager->release(pass_direction::forward);
  }

  /// Call it on each result of the block. Backward acquires the weights when it reaches the first
  /// of those, and releases them after the block's last node.
  BERTH_LAZY variable keep_for_backward(variable y) {
    if (!pass_ || !y.tracked()) return y;
    if (!end_) {
      // Nodes run in falling order, so this one runs after the block's, even if the block's input
      // needs no gradient.
      end_ = std::make_shared<node>("release weights", y.value);
      end_->extents = {0};
      end_->order = start_;
      end_->backward = [pass = pass_](const array&, gradient_sink&) { pass->release(); };
    }
    return record("acquire weights", y.value, {y.origin, end_},
                  [pass = pass_](array dy, gradient_sink& inputs) {
                    pass->acquire();
                    inputs.buffer(1);
                    inputs.add(0, std::move(dy));
                  });
  }

 private:
  /// Also releases if a backward pass throws, when its graph is freed.
  struct backward_pass {
    explicit backward_pass(std::shared_ptr<weight_manager> own) : manager(std::move(own)) {}
    backward_pass(const backward_pass&) = delete;
    backward_pass& operator=(const backward_pass&) = delete;
    ~backward_pass() { release(); }

    void acquire() {
      if (!acquired) manager->acquire(pass_direction::backward);
      acquired = true;
    }
    void release() {
      if (std::exchange(acquired, false)) manager->release(pass_direction::backward);
    }

    std::shared_ptr<weight_manager> manager;
    bool acquired = false;
  };

  u64 start_ = next_moment();
  std::shared_ptr<backward_pass> pass_;
  std::shared_ptr<node> end_;
};

}  // namespace berth::detail
