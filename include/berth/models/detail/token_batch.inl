// Packing and partitioning sequences on the host.
#pragma once

#include <berth/detail/math/random.hpp>
#include <berth/models/token_batch.hpp>

#include <numeric>
#include <utility>

namespace berth {
namespace detail {

BERTH_OUT_OF_LINE packed_rows::packed_rows(std::span<const token_row> rows,
                                           std::span<const u64> seeds) {
  require(seeds.empty() || seeds.size() == rows.size(), "pack_rows: there are ", rows.size(),
          " sequences, but ", seeds.size(), " dropout seeds");
  for (std::size_t r = 0; r < rows.size(); ++r) {
    const token_row& row = rows[r];
    require(row.ids.size() == row.labels.size(), "pack_rows: sequence ", r, " has ", row.ids.size(),
            " ids, but ", row.labels.size(), " labels");
    i64 free = 0;
    for (const auto& [own, load, name, file] : row.images) {
      require(own.rows > 0 && own.columns > 0 &&
                  own.first_token >= std::exchange(free, own.end()) &&
                  own.end() <= std::ssize(row.ids) && load,
              "pack_rows: an image of sequence ", r,
              " is empty, out of order, or outside the sequence");
      const auto pixels = load();
      require(pixels && std::ssize(pixels->rgb) == 3 * pixels->size.height * pixels->size.width,
              "pack_rows: an image of sequence ", r, " does not have three bytes for each pixel");
      images.push_back({{std::ssize(ids) + own.first_token, own.rows, own.columns}, pixels});
    }
    auto next_start = row.document_starts.begin();
    std::int32_t position = 0;
    for (std::size_t t = 0; t < row.ids.size(); ++t) {
      if (next_start != row.document_starts.end() && std::cmp_equal(*next_start, t)) {
        lengths.push_back(std::exchange(position, 0));
        ++next_start;
      }
      ids.push_back(row.ids[t]);
      targets.push_back(t + 1 < row.ids.size() ? row.labels[t + 1] : ignored_label);
      positions.push_back(position++);
      if (!seeds.empty()) keys.push_back(static_cast<i64>(random_bits(seeds[r], t)));
    }
    lengths.push_back(position);
    counted += row.counted();
  }
}

BERTH_OUT_OF_LINE erased_value tokens_on(device& place, any_tokens batch) {
  for (variable* each : {&access::raw(batch.ids), &access::raw(batch.targets),
                         &access::raw(batch.positions), &access::raw(batch.dropout_keys),
                         &access::raw(batch.n_items), &access::raw(batch.loss_scale)})
    *each = transferred(place, *each);
  return erase_value(std::move(batch));
}

BERTH_OUT_OF_LINE std::vector<std::vector<std::size_t>> deal_sizes(
    std::span<const std::size_t> sizes, std::size_t parts) {
  std::vector<std::size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return std::pair(sizes[b], a) < std::pair(sizes[a], b);
  });
  std::vector<std::vector<std::size_t>> groups(parts);
  std::vector<std::size_t> sums(parts);
  for (const std::size_t next : order) {
    const auto lightest =
        static_cast<std::size_t>(std::min_element(sums.begin(), sums.end()) - sums.begin());
    groups[lightest].push_back(next);
    sums[lightest] += sizes[next];
  }
  return groups;
}

}  // namespace detail

BERTH_OUT_OF_LINE std::vector<std::vector<std::size_t>> deal_rows(std::span<const token_row> rows,
                                                                  std::size_t parts) {
  detail::require(parts > 0, "deal_rows: there must be at least one part");
  std::vector<std::size_t> sizes;
  sizes.reserve(rows.size());
  for (const token_row& row : rows) sizes.push_back(row.ids.size());
  return detail::deal_sizes(sizes, parts);
}

}  // namespace berth
