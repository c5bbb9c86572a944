// Rows of tokens on a device, packed end to end, so that no work goes to padding.
#pragma once

#include <berth/io/dataset.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/tensor/create.hpp>

namespace berth {

template <class D>
struct token_batch {
  BOOST_HANA_DEFINE_STRUCT(
      token_batch, (tensor<std::int32_t, D>, ids),
      (tensor<std::int32_t, D>, targets),       ///< the labels, shifted within each row
      (tensor<std::int32_t, D>, positions),     ///< within each row
      (tensor<std::int64_t, D>, dropout_keys),  ///< without a value, nothing drops out
      (tensor<std::int64_t, D>, n_items),       ///< the loss's divisor; by default `counted`
      (tensor<float, D>, loss_scale),           ///< optional, for f16
      (std::vector<std::int64_t>, lengths),
      (std::int64_t, counted));  ///< the targets that are not ignored
};

namespace detail {

struct packed_rows {
  std::vector<std::int32_t> ids, targets, positions;
  std::vector<i64> keys, lengths;
  i64 counted = 0;

  [[gnu::noinline]] packed_rows(std::span<const token_row> rows, std::span<const u64> seeds) {
    require(seeds.empty() || seeds.size() == rows.size(), "pack_rows: there are ", rows.size(),
            " rows, but ", seeds.size(), " dropout seeds");
    for (std::size_t r = 0; r < rows.size(); ++r) {
      const token_row& row = rows[r];
      require(row.ids.size() == row.labels.size(), "pack_rows: row ", r, " has ", row.ids.size(),
              " ids, but ", row.labels.size(), " labels");
      for (std::size_t t = 0; t < row.ids.size(); ++t) {
        ids.push_back(row.ids[t]);
        targets.push_back(t + 1 < row.ids.size() ? row.labels[t + 1] : ignored_label);
        positions.push_back(static_cast<std::int32_t>(t));
        if (!seeds.empty()) keys.push_back(static_cast<i64>(random_bits(seeds[r], t)));
      }
      lengths.push_back(std::ssize(row.ids));
      counted += row.counted();
    }
  }
};

}  // namespace detail

/// Copies the rows to `D`. With a seed for each row, adapters drop out, and a row's masks are the
/// same whatever it is packed with. Does not wait.
template <Device D>
token_batch<D> pack_rows(std::span<const token_row> rows,
                         std::span<const std::uint64_t> dropout_seeds = {}) {
  const detail::packed_rows host(rows, dropout_seeds);
  return {
      from_vector<std::int32_t, D>(host.ids),
      from_vector<std::int32_t, D>(host.targets),
      from_vector<std::int32_t, D>(host.positions),
      dropout_seeds.empty() ? tensor<std::int64_t, D>{} : from_vector<std::int64_t, D>(host.keys),
      {},
      {},
      host.lengths,
      host.counted};
}

/// Deals rows into `parts` groups of nearly equal tokens, as positions in `rows`. Groups may be
/// empty.
inline std::vector<std::vector<std::size_t>> deal_rows(std::span<const token_row> rows,
                                                       std::size_t parts) {
  detail::require(parts > 0, "deal_rows: there must be at least one part");
  std::vector<std::size_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return std::pair(rows[b].ids.size(), a) < std::pair(rows[a].ids.size(), b);
  });
  std::vector<std::vector<std::size_t>> groups(parts);
  std::vector<std::size_t> tokens(parts);
  for (const std::size_t row : order) {
    const auto lightest =
        static_cast<std::size_t>(std::min_element(tokens.begin(), tokens.end()) - tokens.begin());
    groups[lightest].push_back(row);
    tokens[lightest] += rows[row].ids.size();
  }
  return groups;
}

}  // namespace berth
