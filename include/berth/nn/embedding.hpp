// Looking up token ids in a table.
#pragma once

#include <berth/ops/transfer.hpp>

namespace berth {

/// The rows of `table` [vocabulary, H] for `ids` [...], as [..., H]. The row `padding_id` gets no
/// gradient. An id outside the table throws at the next wait.
template <Floating T, Index I, Device D>
tensor<T, D> embed(const tensor<T, D>& table, const tensor<I, D>& ids,
                   std::int64_t padding_id = -1) {
  using detail::access;
  return access::make<T, D>(embed_variable(access::of(table), access::of(ids).value, padding_id));
}

template <class Table, class Ids, class Fix = detail::advice<Table, Ids>>
void embed(const Table&, const Ids&, std::int64_t = -1) = delete;

/// `embed` as a layer.
template <class T, class D>
struct embedding {
  BOOST_HANA_DEFINE_STRUCT(embedding, (tensor<T, D>, weight),
                           (std::optional<std::int64_t>, padding_id));

  template <Index I>
  tensor<T, D> operator()(const tensor<I, D>& ids) const {
    return embed(weight, ids, padding_id.value_or(-1));
  }

  template <class X, class Fix = detail::advice<X, D>>
  void operator()(const X&) const = delete;
};

namespace detail {

struct region;

/// With a `part`, the table is those rows of a larger one, and the other ids give zeros.
BERTH_LAZY variable embed_variable(const variable& table, const array& given, i64 padding_id,
                                   const region* part = nullptr);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/embedding.inl>
#endif
