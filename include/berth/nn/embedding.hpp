// Looking up token ids in a table.
#pragma once

#include <berth/backend/kernels/rows.hpp>
#include <berth/ops/transfer.hpp>

namespace berth {
namespace detail {

[[gnu::noinline]] inline variable embed_variable(const variable& table, const array& given,
                                                 i64 padding_id) {
  require(table.value.rank() == 2, "embed: the table has shape ", table.value.extents,
          ", not [vocabulary, hidden]");
  device& place = table.value.place();
  const array rows = as_rows(table.value);
  const array ids = as_dense(given);
  const i64 vocabulary = rows.extents[0];
  const grid size{ids.elements(), rows.extents[1]};
  const array out = allocate(place, rows.type, appended(ids.extents, {size.columns}));
  launch(place,
         check_indices_kernel{{}, "embed", ids.read(), size.rows, vocabulary, place.faults()});
  launch(place,
         gather_rows_kernel{
             {}, rows.read_rows(), {out.write(), size.columns}, ids.read(), vocabulary, size});
  return record("embed", out, {table.origin},
                [=, kept = saved(ids)](const array& gradient, gradient_sink& inputs) {
                  array targets = *kept;
                  if (padding_id >= 0)
                    targets =
                        map(formula::select, map(formula::equal, targets, padding_id), -1, targets);
                  const array from = as_rows(gradient);
                  const gradient_buffer to = inputs.buffer(0);
                  if (!to.accumulate) map_into(to.data, formula::copy, 0.0F);
                  launch(from.place(), scatter_add_rows_kernel{{},
                                                               from.read_rows(),
                                                               to.data.write_rows(),
                                                               targets.read(),
                                                               vocabulary,
                                                               size.rows,
                                                               size.columns,
                                                               from.place().is_cpu() ? 16 : 512});
                });
}

}  // namespace detail

/// The rows of `table` [vocabulary, H] for `ids` [...], as [..., H]. The row `padding_id` gets no
/// gradient. An id outside the table throws at the next wait.
template <Floating T, Index I, Device D>
tensor<T, D> embed(const tensor<T, D>& table, const tensor<I, D>& ids,
                   std::int64_t padding_id = -1) {
  using detail::access;
  return access::make<T, D>(
      detail::embed_variable(access::of(table), access::of(ids).value, padding_id));
}

template <class... A, class Fix = detail::advice<A...>>
void embed(const A&...) = delete;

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

}  // namespace berth
