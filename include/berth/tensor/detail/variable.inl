// Making variables, and saving arrays for the backward pass.
#pragma once

#include <berth/tensor/detail/variable.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable::variable(const array& data) noexcept : value(data) {}
BERTH_OUT_OF_LINE variable::variable(array&& data) noexcept : value(std::move(data)) {}
BERTH_OUT_OF_LINE variable::variable(array data, std::shared_ptr<node> from) noexcept
    : value(std::move(data)), origin(std::move(from)) {}

BERTH_OUT_OF_LINE saved::saved(array value)
    : value_(std::move(value)), version_(value_ ? value_.memory->writes() : 0) {}

BERTH_OUT_OF_LINE const array& saved::operator*() const {
  require(!value_ || value_.memory->writes() == version_, "backward: a tensor of shape ",
          value_.extents, " was overwritten after the forward pass had used it");
  return value_;
}

}  // namespace berth::detail
