// The sampler: which sequences each step takes, and how ranks and micro-batches share them.
#pragma once

#include <berth/models/token_batch.hpp>

namespace berth {

/// How a data set is cut into steps.
struct batch_options {
  std::int64_t size = 8;  ///< the global batch size, in examples
  /// The consecutive sequences of one example, such as 2 for preference pairs. They stay together
  /// and in order.
  std::int64_t rows_an_example = 1;
  bool shuffle = true;
  std::uint64_t seed = 0;
};

/// The sequences of a batch or a micro-batch. They point into the data set.
struct batch_rows {
  std::vector<token_row> rows;
  std::vector<std::size_t> indices;  ///< of each sequence in the data set
  std::vector<std::uint64_t>
      dropout_seeds;  ///< one per sequence, for `pack_rows`; may be left empty
  std::int64_t rows_an_example = 1;

  std::int64_t examples() const { return std::ssize(rows) / rows_an_example; }
  BERTH_LAZY std::int64_t tokens() const;
  BERTH_LAZY std::int64_t counted() const;  ///< the tokens that have a label

  /// Partitions the examples into `ranks` × `micro_batches` parts of nearly equal tokens, and
  /// returns the non-empty parts of `rank`.
  BERTH_LAZY std::vector<batch_rows> share(std::size_t micro_batches, int rank = 0,
                                           int ranks = 1) const;
};

/// The steps of one epoch after another. An epoch's last step may be short.
class epoch_batches {
 public:
  /// `data` must outlive this. Throws if it is empty, or is not a whole number of examples.
  BERTH_LAZY explicit epoch_batches(const token_dataset& data, batch_options options = {});

  std::int64_t examples() const { return examples_; }
  std::int64_t steps_per_epoch() const { return (examples_ - 1) / options_.size + 1; }

  /// The batch that follows `done` steps. It depends on nothing else, so all ranks get the same
  /// batch, and resuming needs only the step count.
  BERTH_LAZY batch_rows after(std::int64_t done);

 private:
  const token_dataset* data_;
  batch_options options_;
  std::int64_t examples_ = 0;
  std::int64_t ordered_epoch_ = -1;
  std::vector<std::size_t> order_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/batches.inl>
#endif
