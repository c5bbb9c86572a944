// Finding the trainable tensors of a model.
#pragma once

#include <berth/nn/members.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/quant/weight.hpp>

#include <boost/hana/first.hpp>
#include <boost/hana/string.hpp>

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

  parameter(std::string name, detail::variable data);

  const detail::variable& erased() const { return data_; }

  static std::vector<float> read(const detail::array& x);

  std::string name_;
  detail::variable data_;
};

/// What optimizers, clipping and saving take. Lists of several models may be joined.
using parameter_list = std::vector<parameter>;

namespace detail {

/// Those parameters of a list that are on one device.
struct device_parameters {
  device* place;
  std::vector<std::size_t> members;  ///< positions in the list
};

std::string member_path(const std::string& path, std::string_view member);

/// Lists `x` if it needs a gradient and is not listed yet. A tied weight is listed once.
void list_leaf(parameter_list& found, const std::string& path, const variable& x);

/// Gives a layer's members to `list_leaf`.
struct member_lister {
  parameter_list* found;
  const std::string* path;

  void operator()(const char* member, const variable& x) const;
};

void append(parameter_list& all, const parameter_list& more);

template <class X>
void collect(parameter_list& found, const std::string& path, const X& x) {
  namespace hana = boost::hana;
  if constexpr (Tensor<X>) {
    if constexpr (Floating<typename X::value_type>) list_leaf(found, path, access::raw(x));
  } else if constexpr (requires { tensor_members<X>::each(x, member_lister{}); }) {
    tensor_members<X>::each(x, member_lister{&found, &path});
  } else if constexpr (requires { x.plain(); }) {
    if (!x.is_quantized()) collect(found, path, x.plain());
  } else if constexpr (requires { x.parameters(); }) {
    for (const parameter& each : x.parameters())
      list_leaf(found, member_path(path, each.name()), access::of(each));
  } else if constexpr (hana::Struct<X>::value) {
    static const auto accessors = hana::accessors<X>();  // so that no code builds them
    hana::unpack(accessors, [&](const auto&... members) {
      (collect(found, member_path(path, hana::first(members).c_str()), hana::second(members)(x)),
       ...);
    });
  } else if constexpr (std::is_same_v<hana::tag_of_t<X>, hana::tuple_tag>) {
    int index = 0;
    hana::unpack(x, [&](const auto&... items) {
      (collect(found, member_path(path, text(index++)), items), ...);
    });
  } else if constexpr (requires { x.has_value() && &*x; }) {
    if (x.has_value()) collect(found, path, *x);
  } else if constexpr (requires { x.begin() != x.end(); } &&
                       !std::is_convertible_v<X, std::string_view>) {
    int index = 0;
    for (const auto& item : x) collect(found, member_path(path, text(index++)), item);
  } else {
    static_assert(
        std::is_void_v<device_of<X>> || requires { x.format(); },
        "parameters looks into structs whose members are declared with BOOST_HANA_DEFINE_STRUCT");
  }
}

}  // namespace detail

/// The trainable tensors in `model`, on whatever devices: a tensor, anything with a member
/// `parameters()`, or Hana structs, Hana tuples, containers and optionals of them. Names start with
/// `prefix`. A tied tensor is listed once.
/// Throws for a tensor that is computed from a trainable one, as the result of `transfer` is: it
/// would never be updated.
template <class Model>
parameter_list parameters(const Model& model, const std::string& prefix = {}) {
  parameter_list found;
  detail::collect(found, prefix, model);
  return found;
}

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/impl/parameters.hpp>
#endif
