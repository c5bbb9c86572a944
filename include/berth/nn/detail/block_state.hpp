// The state that a block keeps during generation, with its device and its layers' kinds erased.
#pragma once

#include <berth/detail/backend/attention.hpp>

#include <functional>
#include <span>
#include <vector>

namespace berth {

struct cache_plan;

namespace detail {

/// One layer's state. Its prefill and its step have the arguments of its kind.
class layer_state {
 public:
  virtual ~layer_state() = default;
  virtual void keep(const std::vector<i64>& sequences) = 0;
  virtual std::size_t bytes() const = 0;
  virtual std::shared_ptr<layer_state> copied_to(device& /*place*/) const {
    fail(
        "transfer: this generation_state holds a state of your own kind, whose type is fixed to "
        "its device; make another on the new device, and prefill that");
  }

  template <class Kind>
  Kind& as() {
    auto* own = dynamic_cast<Kind*>(this);
    require(own != nullptr,
            "generation_state: it holds a state of another kind; give each "
            "further layer of a block its own part(i)");
    return *own;
  }
};

/// Erases a user's `LayerState`.
template <class Kind>
struct layer_state_of final : layer_state {
  explicit layer_state_of(const cache_plan& plan) : own(plan) {}
  void keep(const std::vector<i64>& sequences) override { own.keep(sequences); }
  std::size_t bytes() const override { return own.bytes(); }

  Kind own;
};

/// An interface, so that a program that only trains links none of the KV cache's kernels.
class block_state {
 public:
  using make_layer = std::shared_ptr<layer_state>(const cache_plan& plan);
  /// A prefill gets the index of its first prompt, and a step gets nothing.
  using run_layer = std::function<void(layer_state&, std::optional<i64> first_prompt)>;

  virtual ~block_state() = default;

  /// Checks the pass against the plan, and runs it on the layer, which the first pass makes.
  virtual void advance(std::span<const i64> lengths, make_layer* make, const run_layer& run) = 0;

  /// Advances a KV cache. A step also writes `out` and any `lse`, and returns true. Attention
  /// within a prefill needs no cache, and is left to the caller.
  virtual bool attend(const attention_arrays& data, std::span<const token_counts> sequences,
                      const attention_rule& rule) = 0;

  virtual std::shared_ptr<block_state> part(std::size_t index) = 0;

  // These cover the parts too.
  virtual void keep(const std::vector<i64>& sequences) = 0;
  virtual std::size_t bytes() const = 0;
  virtual std::shared_ptr<block_state> copied_to(device& place) const = 0;
  virtual i64 calls() const = 0;  ///< how often each layer has advanced, or -1 if they differ
};

}  // namespace detail
}  // namespace berth
