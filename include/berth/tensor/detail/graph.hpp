// The autograd graph, with element types and devices erased.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/tensor/detail/region.hpp>
#include <berth/tensor/detail/variable.hpp>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

namespace berth::detail {

/// A pending contribution to a leaf's gradient, counted in `node::users`.
class leaf_use {
 public:
  explicit leaf_use(std::shared_ptr<node> leaf);
  leaf_use(leaf_use&&) noexcept = default;
  leaf_use& operator=(leaf_use&&) = delete;
  ~leaf_use();

  /// Marks the contribution as made. The leaf's last one calls this thread's `grad_ready_hook`s.
  void complete();

 private:
  std::shared_ptr<node> leaf_;
};

/// Marks a leaf as a shard of a parameter, which a checkpoint stores whole.
struct leaf_part : region {
  u64 parameter;  ///< the same for all its parts
};

/// An autograd node: the operation that made a tensor. A leaf has no inputs, and accumulates its
/// gradient.
struct node {
  node(const char* operation, const array& result)
      : name(operation), place(&result.place()), type(result.type), extents(result.extents) {}
  node(const node&) = delete;
  node& operator=(const node&) = delete;

  ~node();

  /// Zeros returned by `grad()` count as a gradient only once they are written. Otherwise reading a
  /// gradient would make the optimizer decay an unused parameter.
  bool has_gradient() const {
    return gradient && blank != std::pair(gradient.memory->serial(), gradient.memory->version());
  }

  const char* name;  ///< only for messages
  device* place;
  dtype type;
  shape extents;
  u64 order = next_moment();                  ///< higher than that of every input
  std::vector<std::shared_ptr<node>> inputs;  ///< null where an input needs no gradient
  backward_function backward;                 ///< dropped, with what it saved, once it has run
  bool leaf = false;
  bool transfer = false;      ///< it only copies its one input to another device
  array gradient;             ///< a leaf's, in float
  std::pair<u64, u64> blank;  ///< the serial number and the version of those zeros
  std::shared_ptr<const leaf_part> part;
  std::vector<leaf_use> uses;  ///< of the leaves that `backward` adds to
  std::atomic<int> users = 0;  ///< a leaf's outstanding uses
};

/// Where `x` lies in its parameter, or null unless it is a shard of one.
inline const region* shard_of(const variable& x) {
  return x.origin ? x.origin->part.get() : nullptr;
}

/// Whether this is a rank's shard of a parameter.
inline bool is_rank_shard(const node& leaf) { return leaf.part && leaf.part->axis == region::flat; }

/// Frees the graph iteratively, since recursion through inputs and backward closures would overflow
/// the stack on a long chain. Nested destructors hand their members to the thread's outermost one.
BERTH_SHARED inline node::~node() {
  struct remains {
    std::vector<std::shared_ptr<node>> inputs;
    backward_function backward;
  };
  thread_local std::vector<remains>* outermost = nullptr;
  if (inputs.empty() && !backward) return;
  remains own{std::move(inputs), std::exchange(backward, nullptr)};
  if (outermost != nullptr) {
    outermost->push_back(std::move(own));
    return;
  }
  std::vector<remains> waiting;
  const scoped_value collecting(outermost, &waiting);
  for (own = {}; !waiting.empty(); own = {}) {
    own = std::move(waiting.back());
    waiting.pop_back();
  }
}

/// Scoped hook, called on this thread when a parameter's gradient is complete.
class grad_ready_hook {
 public:
  BERTH_LAZY explicit grad_ready_hook(std::function<void(const node&)> callback)
      : callback_(std::move(callback)) {}

  static void notify(const node& leaf) {
    for (const grad_ready_hook* each = innermost(); each != nullptr; each = each->scope_.before())
      each->callback_(leaf);
  }

 private:
  BERTH_SHARED static const grad_ready_hook*& innermost() {
    thread_local const grad_ready_hook* listener = nullptr;
    return listener;
  }

  std::function<void(const node&)> callback_;
  scoped_value<const grad_ready_hook*> scope_{innermost(), this};
};

inline leaf_use::leaf_use(std::shared_ptr<node> leaf) : leaf_(std::move(leaf)) { ++leaf_->users; }
inline leaf_use::~leaf_use() {
  if (leaf_) --leaf_->users;
}
inline void leaf_use::complete() {
  const auto leaf = std::exchange(leaf_, nullptr);
  if (--leaf->users == 0) grad_ready_hook::notify(*leaf);
}

inline void register_uses(std::vector<leaf_use>& uses,
                          const std::vector<std::shared_ptr<node>>& inputs) {
  for (const auto& input : inputs) {
    if (input && input->leaf) uses.emplace_back(input);
  }
}

/// Makes `slot` writable: allocates it, or copies it if it is shared or of the wrong type.
inline gradient_buffer writable(array& slot, const node& owner) {
  const dtype type = owner.leaf ? dtype::f32 : owner.type;
  const bool accumulate = static_cast<bool>(slot);
  if (!slot)
    slot = allocate(*owner.place, type, owner.extents);
  else if (!slot.exclusive() || (slot.type != type && slot.type != dtype::f32))  // as after a cast
    slot = copied(slot, type);
  return {slot, accumulate};
}

/// Gradients accumulated for nodes whose backward has not run yet, newest node first.
using pending_gradients = std::map<u64, std::pair<std::shared_ptr<node>, array>, std::greater<>>;

/// Where a backward function puts the gradients of its inputs.
class gradient_sink {
 public:
  gradient_sink(const std::vector<std::shared_ptr<node>>& inputs, pending_gradients& pending,
                const node* boundary)
      : inputs_(&inputs), pending_(&pending), boundary_(boundary) {}

  bool wants(std::size_t input) const { return (*inputs_)[input] != nullptr; }
  const node* boundary() const { return boundary_; }  ///< where this backward pass stops, or null
  const shape& extents(std::size_t input) const { return (*inputs_)[input]->extents; }

  /// `gradient` has the input's shape and device, and any floating-point type.
  [[gnu::noinline]] void add(std::size_t input, array gradient) {
    if (!wants(input)) return;
    const node& owner = *(*inputs_)[input];
    array& sum = slot(input);
    if (sum) {
      const array target = writable(sum, owner).data;
      map_into(target, formula::add, target, gradient);
    } else {
      const bool fits = !owner.leaf || (gradient.type == dtype::f32 && gradient.exclusive());
      sum = fits ? std::move(gradient) : copied(gradient, dtype::f32);
    }
  }

  /// A dense array in the input's shape, for kernels that can add in place.
  gradient_buffer buffer(std::size_t input) { return writable(slot(input), *(*inputs_)[input]); }

  /// The same in float, for accumulating many gradients.
  gradient_buffer float_buffer(std::size_t input) {
    array& sum = slot(input);
    const node& owner = *(*inputs_)[input];
    if (!sum) return {sum = allocate(*owner.place, dtype::f32, owner.extents), false};
    if (sum.type != dtype::f32 || !sum.exclusive()) sum = copied(sum, dtype::f32);
    return {sum, true};
  }

  /// Passes the inputs' gradients so far to `check`.
  void check_all(result_check check, const char* operation) const {
    for (const auto& owner : *inputs_) {
      if (!owner) continue;
      const auto found = pending_->find(owner->order);
      check(operation, found != pending_->end() ? found->second.second : owner->gradient, true);
    }
  }

 private:
  array& slot(std::size_t input) {
    const auto& owner = (*inputs_)[input];
    if (owner->leaf && owner.get() != boundary_) return owner->gradient;
    return pending_->try_emplace(owner->order, owner, array{}).first->second.second;
  }

  const std::vector<std::shared_ptr<node>>* inputs_;
  pending_gradients* pending_;
  const node* boundary_;
};

/// Gives `owner`, which may be null, a gradient from outside any backward function.
inline void add_pending(pending_gradients& pending, const std::shared_ptr<node>& owner,
                        array gradient, const node* boundary = nullptr) {
  const std::vector owners{owner};
  gradient_sink(owners, pending, boundary).add(0, std::move(gradient));
}

/// Runs backward from the `pending` nodes. Nodes with an order below `oldest` stay pending. Stops
/// at `boundary`, and returns the gradient that reaches it.
[[gnu::noinline]] inline array propagate_pending(pending_gradients& pending, const node* boundary,
                                                 u64 oldest = 0) {
  const recording_scope off(false);
  array arrived;
  while (!pending.empty() && pending.begin()->first >= oldest) {
    auto [current, sum] = std::move(pending.extract(pending.begin()).mapped());
    sum = as_type(sum, current->type);
    if (current.get() == boundary) {
      arrived = std::move(sum);
      continue;
    }
    require(current->backward != nullptr, "backward: '", current->name,
            "' has been back-propagated already, which freed what it had saved; run the forward "
            "pass again, or add the losses and call backward once");
    const auto inputs = std::exchange(current->inputs, {});
    gradient_sink sink(inputs, pending, boundary);
    std::exchange(current->backward, nullptr)(std::move(sum), sink);
    if (const result_check check = nan_hook()) sink.check_all(check, current->name);
    for (leaf_use& use : std::exchange(current->uses, {})) use.complete();
  }
  return arrived;
}

/// Back-propagates `gradient` from `root`. Stops at `boundary`, and returns the gradient that
/// reaches it.
[[gnu::noinline]] inline array propagate(const std::shared_ptr<node>& root, array gradient,
                                         const node* boundary = nullptr) {
  pending_gradients pending;
  add_pending(pending, root, std::move(gradient), boundary);
  return propagate_pending(pending, boundary);
}

}  // namespace berth::detail
