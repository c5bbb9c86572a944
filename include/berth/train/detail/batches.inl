// Shuffling an epoch, and partitioning a batch.
#pragma once

#include <berth/train/batches.hpp>

namespace berth {

BERTH_OUT_OF_LINE std::int64_t batch_rows::tokens() const {
  std::int64_t sum = 0;
  for (const token_row& row : rows) sum += std::ssize(row.ids);
  return sum;
}

BERTH_OUT_OF_LINE std::int64_t batch_rows::counted() const {
  std::int64_t sum = 0;
  for (const token_row& row : rows) sum += row.counted();
  return sum;
}

BERTH_OUT_OF_LINE std::vector<batch_rows> batch_rows::share(std::size_t micro_batches, int rank,
                                                            int ranks) const {
  using detail::require;
  require(micro_batches > 0, "batch_rows: there must be at least one micro-batch");
  require(rank >= 0 && rank < ranks, "batch_rows: there is no rank ", rank, " among ", ranks);
  require(rows_an_example > 0 && std::ssize(rows) % rows_an_example == 0 &&
              indices.size() == rows.size() &&
              (dropout_seeds.empty() || dropout_seeds.size() == rows.size()),
          "batch_rows: ", rows.size(), " rows with ", indices.size(), " indices and ",
          dropout_seeds.size(), " dropout seeds are not whole examples of ", rows_an_example);
  const auto width = static_cast<std::size_t>(rows_an_example);
  std::vector<std::size_t> sizes(rows.size() / width);
  for (std::size_t row = 0; row < rows.size(); ++row) sizes[row / width] += rows[row].ids.size();
  const auto stride = static_cast<std::size_t>(ranks);
  const auto groups = detail::deal_sizes(sizes, stride * micro_batches);

  std::vector<batch_rows> parts;
  for (auto g = static_cast<std::size_t>(rank); g < groups.size(); g += stride) {
    if (groups[g].empty()) continue;
    batch_rows& part = parts.emplace_back();
    part.rows_an_example = rows_an_example;
    for (const std::size_t example : groups[g]) {
      for (std::size_t row = example * width; row < (example + 1) * width; ++row) {
        part.rows.push_back(rows[row]);
        part.indices.push_back(indices[row]);
        if (!dropout_seeds.empty()) part.dropout_seeds.push_back(dropout_seeds[row]);
      }
    }
  }
  return parts;
}

BERTH_OUT_OF_LINE epoch_batches::epoch_batches(const token_dataset& data, batch_options options)
    : data_(&data), options_(options) {
  using detail::require;
  require(options.size > 0 && options.rows_an_example > 0, "epoch_batches: a step of ",
          options.size, " examples with ", options.rows_an_example, " rows each is empty");
  const auto rows = static_cast<std::int64_t>(data.size());
  require(rows > 0, "epoch_batches: the data has no rows");
  require(rows % options.rows_an_example == 0, "epoch_batches: the data has ", rows,
          " rows, which is not a whole number of examples of ", options.rows_an_example, " rows");
  examples_ = rows / options.rows_an_example;
}

BERTH_OUT_OF_LINE batch_rows epoch_batches::after(std::int64_t done) {
  detail::require(done >= 0, "epoch_batches: there is no step after ", done, " steps");
  const std::int64_t epoch = done / steps_per_epoch();
  const auto count = static_cast<std::size_t>(examples_);
  if (options_.shuffle && epoch != ordered_epoch_)
    order_ = shuffled_order(count, (options_.seed << 24) + static_cast<std::uint64_t>(epoch));
  ordered_epoch_ = epoch;

  batch_rows step;
  step.rows_an_example = options_.rows_an_example;
  const auto width = static_cast<std::size_t>(options_.rows_an_example);
  const auto first = static_cast<std::size_t>(done % steps_per_epoch() * options_.size);
  const std::size_t end = std::min(count, first + static_cast<std::size_t>(options_.size));
  for (std::size_t at = first * width; at < end * width; ++at) {
    const std::size_t index = options_.shuffle ? order_[at / width] * width + at % width : at;
    step.rows.push_back((*data_)[index]);
    step.indices.push_back(index);
    step.dropout_seeds.push_back(static_cast<std::uint64_t>(epoch) * data_->size() + at);
  }
  return step;
}

}  // namespace berth
