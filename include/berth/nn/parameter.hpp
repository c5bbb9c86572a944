// A trainable tensor with its name, as optimizers take it.
#pragma once

#include <berth/tensor/tensor.hpp>

#include <string>
#include <vector>

namespace berth {

/// A trainable tensor on any device, with the path of members that leads to it.
class parameter {
 public:
  template <Floating T, Device D>
  parameter(std::string name, const tensor<T, D>& leaf)
      : parameter(std::move(name), detail::access::of(leaf)) {}

  const std::string& name() const { return name_; }
  const berth::shape& shape() const { return data_.value.extents; }

  /// The same tensor under another name.
  parameter renamed(std::string name) const { return {std::move(name), data_}; }

  /// The tensor with its types again. Throws if they are not `T` and `D`.
  template <Floating T, Device D>
  tensor<T, D> as() const {
    detail::require(
        data_.value.type == dtype_of<T> && &data_.value.place() == &detail::device_for<D>(),
        "parameter: ", name_, " is ", data_.value.type, " on ", data_.value.place().name(),
        ", not ", dtype_of<T>, " on ", device_name<D>());
    return detail::access::make<T, D>(data_);
  }

  /// The values and the gradient on the host. Both wait.
  std::vector<float> values() const { return read(data_.value); }
  std::vector<float> gradient() const { return read(detail::gradient_of(data_)); }

 private:
  friend struct detail::access;

  BERTH_LAZY parameter(std::string name, detail::variable data);

  const detail::variable& erased() const { return data_; }

  BERTH_LAZY static std::vector<float> read(const detail::array& x);

  std::string name_;
  detail::variable data_;
};

/// What optimizers, clipping and saving take. Lists of several models may be joined.
using parameter_list = std::vector<parameter>;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/parameter.inl>
#endif
