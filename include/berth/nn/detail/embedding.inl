// The lookup, and its gradient.
#pragma once

#include <berth/detail/backend/kernels/rows.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/nn/embedding.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable embed_variable(const variable& table, const array& given, i64 padding_id,
                                          const region* part) {
  require(table.value.rank() == 2, "embed: the table has shape ", table.value.extents,
          ", not [vocabulary, hidden]");
  device& place = table.value.place();
  const array rows = as_rows(table.value);
  array ids = as_dense(given);
  const i64 vocabulary = rows.extents[0];
  const grid size{ids.elements(), rows.extents[1]};
  const array out = allocate(place, rows.type, appended(ids.extents, {size.columns}));
  launch(place, check_indices_kernel{.operation = "embed",
                                     .index = ids.read(),
                                     .count = size.rows,
                                     .available = part != nullptr ? part->whole[0] : vocabulary,
                                     .faults = place.faults()});
  if (part != nullptr) {
    ids = map(formula::subtract, ids, part->first);
    padding_id -= part->first;
  }
  launch(place, gather_rows_kernel{.from = rows.read_rows(),
                                   .to = {out.write(), size.columns},
                                   .index = ids.read(),
                                   .available = vocabulary,
                                   .size = size});
  return record(
      "embed", out, {table.origin},
      [=, kept = saved(ids)](const array& gradient, gradient_sink& inputs) {
        array targets = *kept;
        if (padding_id >= 0)
          targets = map(formula::select, map(formula::equal, targets, padding_id), -1, targets);
        const array from = as_rows(gradient);
        const gradient_buffer to = inputs.buffer(0);
        if (!to.accumulate) map_into(to.data, formula::copy, 0.0F);
        launch(from.place(),
               scatter_add_rows_kernel{.from = from.read_rows(),
                                       .to = to.data.write_rows(),
                                       .index = targets.read(),
                                       .available = vocabulary,
                                       .rows = size.rows,
                                       .columns = size.columns,
                                       .teams = from.place().tuning().scatter.embedding_teams});
      });
}

}  // namespace berth::detail
