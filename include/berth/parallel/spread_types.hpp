// Distributed tensors, which span several devices of one process. spread.hpp makes and converts
// them.
//
// Each prints as the whole tensor, which waits. Operands on different lists of devices do not mix,
// even if the lists differ only in order.
#pragma once

#include <berth/parallel/detail/replicas.hpp>
#include <berth/quant/weight.hpp>

#include <ostream>

// Each of these types takes only itself, and never converts to a plain tensor.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define BERTH_SPREAD_TYPE(name)                                                 \
  static_assert(detail::DistinctDevices<D...>, "list each device once");        \
  using value_type = T;                                                         \
  using devices = device_list<D...>;                                            \
  name() = default;                                                             \
  template <class Other, class Fix = detail::placement_advice<name, Other>>     \
    requires(detail::Distributed<Other> || Tensor<Other>)                       \
  name(const Other&) = delete;                                                  \
  template <class U, class Other, class Fix = detail::distributed_advice<name>> \
  operator tensor<U, Other>() const = delete
// NOLINTEND(bugprone-macro-parentheses)

namespace berth {

/// Names the devices of distributed tensors, as in `loss_options<device_list<gpu<0>, gpu<1>>>`.
template <class... D>
struct device_list {};

namespace detail {
// Each gives a heading, and then the elements of the whole.
BERTH_LAZY std::string printed_shards(const shards& x, const std::ios_base& format);
BERTH_LAZY std::string printed_replicas(const replicas& x, const std::ios_base& format);
BERTH_LAZY std::string printed_terms(const variables& terms, const std::ios_base& format);
BERTH_LAZY std::string printed_weights(const std::vector<weight_data>& parts, int axis,
                                       const std::ios_base& format);
}  // namespace detail

/// A tensor sharded along one axis, with a part on each device. Parts may be uneven or empty.
template <class T, class... D>
class sharded {
 public:
  BERTH_SPREAD_TYPE(sharded);

  /// Throws unless the parts differ only along `axis`.
  sharded(int axis, const tensor<T, D>&... parts) : data_({detail::access::of(parts)...}, axis) {}

  bool has_value() const { return !data_.parts.empty(); }
  int axis() const { return data_.axis; }
  berth::shape shape() const { return data_.whole(); }  ///< of the whole
  /// The parts' sizes along the axis.
  std::vector<std::int64_t> sizes() const { return data_.sizes(); }

  /// What `backward` has accumulated for trainable parts.
  sharded<float, D...> grad() const { return {axis(), part<D>().grad()...}; }
  void zero_grad() const { (part<D>().zero_grad(), ...); }

  friend std::ostream& operator<<(std::ostream& out, const sharded& x) {
    return out << detail::printed_shards(x.data_, out);
  }

 private:
  friend struct detail::access;

  explicit sharded(detail::shards data) : data_(std::move(data)) {
    detail::require_devices(data_.parts, {&detail::expected_device<D>...});
  }

  const detail::shards& erased() const {
    detail::require_parts(data_.parts.size());
    return data_;
  }

  template <class On>
  tensor<T, On> part() const {
    return detail::access::make<T, On>(erased().parts[detail::position_of<On, D...>()]);
  }

  detail::shards data_;
};

/// The same tensor on each device. A write to the first copy reaches all, and one to another
/// throws.
template <class T, class... D>
class replicated {
 public:
  BERTH_SPREAD_TYPE(replicated);

  bool has_value() const { return data_.has_value(); }
  berth::shape shape() const { return first().shape(); }

  /// A trainable one has a single gradient, on the first device.
  tensor<float, detail::first_of<D...>> grad() const { return first().grad(); }
  void zero_grad() const { first().zero_grad(); }

  friend std::ostream& operator<<(std::ostream& out, const replicated& x) {
    return out << detail::printed_replicas(x.data_, out);
  }

 private:
  friend struct detail::access;

  explicit replicated(detail::replicas data) : data_(std::move(data)) {
    detail::require_devices(data_.stored(), {&detail::expected_device<D>...});
  }

  const detail::replicas& erased() const { return data_; }

  template <class On>
  tensor<T, On> part() const {
    return detail::access::make<T, On>(data_.part(detail::position_of<On, D...>()));
  }
  auto first() const { return part<detail::first_of<D...>>(); }

  detail::replicas data_;
};

/// A sum with a term on each device. It can be added to another and scaled. For anything else,
/// complete it with `sum_on`, `replicate` or `shard`.
template <class T, class... D>
class partial {
 public:
  BERTH_SPREAD_TYPE(partial);

  bool has_value() const { return !terms_.empty(); }
  berth::shape shape() const { return erased()[0].value.extents; }

  friend std::ostream& operator<<(std::ostream& out, const partial& x) {
    return out << detail::printed_terms(x.terms_, out);
  }

 private:
  friend struct detail::access;

  explicit partial(detail::variables terms) : terms_(std::move(terms)) {
    detail::require_devices(terms_, {&detail::expected_device<D>...});
  }

  const detail::variables& erased() const {
    detail::require_parts(terms_.size());
    return terms_;
  }

  template <class On>
  tensor<T, On> part() const {
    return detail::access::make<T, On>(erased()[detail::position_of<On, D...>()]);
  }

  detail::variables terms_;
};

/// A layer's matrix in shards, which are plain or quantized.
template <class T, class... D>
class sharded_weight {
 public:
  BERTH_SPREAD_TYPE(sharded_weight);

  sharded_weight(const sharded<T, D...>& plain) : axis_(plain.axis()) {
    for (const detail::variable& each : detail::access::of(plain).parts)
      parts_.push_back({each, nullptr});
  }

  bool has_value() const { return !parts_.empty(); }
  bool is_quantized() const { return erased()[0].packed != nullptr; }
  int axis() const { return axis_; }
  berth::shape shape() const { return detail::joined_shape({part<D>().shape()...}, axis_); }
  std::vector<std::int64_t> sizes() const { return {part<D>().shape()[axis_]...}; }

  /// Throws if the weight is quantized.
  sharded<T, D...> plain() const { return {axis_, part<D>().plain()...}; }

  friend std::ostream& operator<<(std::ostream& out, const sharded_weight& x) {
    return out << detail::printed_weights(x.parts_, x.axis_, out);
  }

 private:
  friend struct detail::access;

  sharded_weight(std::vector<detail::weight_data> parts, int axis)
      : parts_(std::move(parts)), axis_(axis) {
    (part<D>(), ...);  // each checks its device
  }

  const std::vector<detail::weight_data>& erased() const {
    detail::require_parts(parts_.size());
    return parts_;
  }

  template <class On>
  weight<T, On> part() const {
    return detail::access::typed<weight<T, On>>(erased()[detail::position_of<On, D...>()]);
  }

  std::vector<detail::weight_data> parts_;
  int axis_ = 0;
};

}  // namespace berth

#undef BERTH_SPREAD_TYPE

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/spread_types.inl>
#endif
