// Setting a variable until the end of a scope.
#pragma once

#include <utility>

namespace berth::detail {

template <class T>
class scoped_value {
 public:
  scoped_value(T& target, T value)
      : target_(&target), before_(std::exchange(target, std::move(value))) {}
  scoped_value(const scoped_value&) = delete;
  scoped_value& operator=(const scoped_value&) = delete;
  ~scoped_value() { *target_ = before_; }

  T before() const { return before_; }

 private:
  T* target_;
  T before_;
};

}  // namespace berth::detail
