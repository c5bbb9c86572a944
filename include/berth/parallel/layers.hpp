// Tensor parallelism: layers whose weights are sharded over devices. A column-parallel layer,
// something that works on each part, and a row-parallel layer need only one all-reduce, at their
// end.
#pragma once

#include <berth/nn/embedding.hpp>
#include <berth/nn/linear.hpp>
#include <berth/parallel/spread.hpp>

namespace berth {

/// x W' + bias, where each device has some of the outputs.
template <class T, class... D>
struct column_parallel_linear {
  BOOST_HANA_DEFINE_STRUCT(column_parallel_linear,
                           (sharded_weight<T, D...>, weight),  ///< [out, in]
                           (sharded<T, D...>, bias));          ///< [out], or without a value
  static constexpr int weight_axis = 0;

  /// The result is sharded along its last axis.
  sharded<T, D...> operator()(const replicated<T, D...>& x) const {
    using detail::access;
    detail::require(
        weight.axis() == weight_axis && (!bias.has_value() || bias.sizes() == weight.sizes()),
        "column_parallel_linear: shard the weight along axis 0, and the bias with its sizes()");
    return {-1, linear<T, D>{access::part<D>(weight),
                             bias.has_value() ? access::part<D>(bias) : tensor<T, D>{},
                             {}}(access::part<D>(x))...};
  }

  template <class X, class Fix = detail::placement_advice<replicated<T, D...>, X>>
  void operator()(const X&) const = delete;
};

/// x W' + bias, where each device has some of the inputs.
template <class T, class... D>
struct row_parallel_linear {
  BOOST_HANA_DEFINE_STRUCT(row_parallel_linear, (sharded_weight<T, D...>, weight),  ///< [out, in]
                           (tensor<T, detail::first_of<D...>>,
                            bias));  ///< [out], or without a value
  static constexpr int weight_axis = 1;

  /// `x` is sharded along its last axis, as the weight is.
  partial<T, D...> operator()(const sharded<T, D...>& x) const {
    detail::require(weight.axis() == weight_axis,
                    "row_parallel_linear: shard the weight along axis 1");
    detail::require(
        x.axis() == x.shape().rank() - 1 && x.sizes() == weight.sizes(),
        "row_parallel_linear: shard the input along its last axis, with the weight's sizes()");
    return sum_of_each(
        [&]<class On>(const tensor<T, On>& own, const berth::weight<T, On>& matrix) {
          linear<T, On> layer{matrix, {}, {}};
          if constexpr (std::is_same_v<On, detail::first_of<D...>>) layer.bias = bias;
          return layer(own);
        },
        x, weight);
  }

  template <class X, class Fix = detail::placement_advice<sharded<T, D...>, X>>
  void operator()(const X&) const = delete;
};

/// An `embedding` whose table is sharded along the vocabulary. It can be the head of a split loss
/// too.
template <class T, class... D>
struct vocab_parallel_embedding {
  BOOST_HANA_DEFINE_STRUCT(vocab_parallel_embedding, (sharded<T, D...>, weight),
                           (std::optional<std::int64_t>, padding_id));

  template <Index I>
  partial<T, D...> operator()(const replicated<I, D...>& ids) const {
    using namespace detail;
    const shards& table = access::of(weight);
    require(table.axis == 0, "vocab_parallel_embedding: shard the table along axis 0");
    variables terms;
    for (const region& own : regions_of("embed", table.whole(), 0, sizeof...(D), table.sizes())) {
      terms.push_back(embed_variable(table.parts[terms.size()],
                                     access::of(ids).part(terms.size()).value,
                                     padding_id.value_or(-1), &own));
    }
    return access::typed<partial<T, D...>>(std::move(terms));
  }

  template <class X, class Fix = detail::placement_advice<replicated<std::int64_t, D...>, X>>
  void operator()(const X&) const = delete;
};

}  // namespace berth
