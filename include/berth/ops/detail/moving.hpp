// How `transfer` moves a single tensor. The plain functions are defined in transfer.inl.
#pragma once

#include <berth/ops/detail/rebuild.hpp>
#include <berth/tensor/tensor.hpp>

#include <vector>

namespace berth::detail {

variable transferred(device& target, const variable& x);

void transfer_into(const variable& from, const variable& to);

/// Whether two handles are tied: the same elements, and the same gradient if they have one.
bool is_same_tensor(const variable& a, const variable& b);

template <class T, class D>
struct transfer_rule<tensor<T, D>> {
  template <Device To>
  static tensor<T, To> apply(const tensor<T, D>& x) {
    return access::make<T, To>(transferred(device_for<To>(), access::raw(x)));
  }
};

/// While one exists, this thread's transfers copy also within a device, make new leaves instead of
/// nodes, and move a tensor only once.
class moving_leaves {
 public:
  BERTH_SHARED static moving_leaves*& current() {
    thread_local moving_leaves* innermost = nullptr;
    return innermost;
  }

  variable moved(device& target, const variable& x);

 private:
  struct move {
    variable from, to;
  };

  std::vector<move> moves_;
  scoped_value<moving_leaves*> scope_{current(), this};
};

}  // namespace berth::detail
