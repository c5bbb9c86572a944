// Type-erased tensors, the grad mode, and tensors saved for backward.
#pragma once

#include <berth/base/detail/config.hpp>
#include <berth/detail/backend/array.hpp>

#include <functional>
#include <memory>
#include <utility>

namespace berth::detail {

class gradient_sink;
struct node;

/// Takes the gradient of an operation's result, in that result's type and shape.
using backward_function = std::function<void(array gradient, gradient_sink& inputs)>;

/// `skip` is for berth's own passes without a graph, such as inference, where `+=` must rebind as
/// it does in training. `update` is the caller's `no_grad`, where `+=` writes parameters in place.
enum class grad_mode : std::uint8_t { record, skip, update };

BERTH_SHARED inline grad_mode& current_grad_mode() {
  thread_local grad_mode mode = grad_mode::record;
  return mode;
}

inline bool recording() { return current_grad_mode() == grad_mode::record; }

/// Sets whether operations are recorded, until the end of the scope.
struct recording_scope : scoped_value<grad_mode> {
  explicit recording_scope(grad_mode mode) : scoped_value(current_grad_mode(), mode) {}
  explicit recording_scope(bool on) : recording_scope(on ? grad_mode::record : grad_mode::skip) {}
};

using result_check = void (*)(const char* operation, const array& x, bool backward);

/// Gets every result and gradient under `detect_nan`, and is null otherwise.
BERTH_SHARED inline result_check& nan_hook() {
  thread_local result_check check = nullptr;
  return check;
}

/// Scoped hook, called whenever this thread uses a tensor that needs a gradient, in any grad mode.
/// It shares no template with `grad_ready_hook`, since -fvisibility=hidden would give each shared
/// library its own copy of a template's state.
class tensor_use_hook {
 public:
  BERTH_LAZY explicit tensor_use_hook(std::function<void(const std::shared_ptr<node>&)> callback)
      : callback_(std::move(callback)) {}

  static void notify(const std::shared_ptr<node>& origin) {
    if (!origin) return;
    for (const tensor_use_hook* each = innermost(); each != nullptr; each = each->scope_.before())
      each->callback_(origin);
  }

 private:
  BERTH_SHARED static const tensor_use_hook*& innermost() {
    thread_local const tensor_use_hook* listener = nullptr;
    return listener;
  }

  std::function<void(const std::shared_ptr<node>&)> callback_;
  scoped_value<const tensor_use_hook*> scope_{innermost(), this};
};

/// A tensor with its types erased.
struct variable {
  array value;
  std::shared_ptr<node> origin;

  // Out of line, so that typed code stays small however many tags a program uses.
  [[gnu::noinline]] variable() noexcept = default;
  BERTH_LAZY variable(const array& data) noexcept;
  BERTH_LAZY variable(array&& data) noexcept;
  BERTH_LAZY variable(array data, std::shared_ptr<node> from) noexcept;
  [[gnu::noinline]] variable(const variable&) noexcept = default;
  [[gnu::noinline]] variable(variable&&) noexcept = default;
  [[gnu::noinline]] variable& operator=(const variable&) noexcept = default;
  [[gnu::noinline]] variable& operator=(variable&&) noexcept = default;
  [[gnu::noinline]] ~variable() = default;

  explicit operator bool() const { return static_cast<bool>(value); }

  /// Whether autograd records an operation on this variable now.
  bool tracked() const {
    tensor_use_hook::notify(origin);
    return origin != nullptr && recording();
  }
};

/// An array saved for backward. Reading it throws if it has been overwritten since.
class saved {
 public:
  BERTH_LAZY saved(array value = {});

  BERTH_LAZY const array& operator*() const;

  /// Releases this reference, so that the array can be reused in place if it has no other.
  array take() { return std::move(const_cast<array&>(**this)); }

 private:
  array value_;
  u64 version_;
};

/// An array to write a gradient into.
struct gradient_buffer {
  array data;
  bool accumulate = false;  ///< it holds a gradient already, which is to be added to

  float beta() const { return accumulate ? 1 : 0; }
};

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/tensor/detail/variable.inl>
#endif
