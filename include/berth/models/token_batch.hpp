// A micro-batch on a device. Its sequences are packed end to end (varlen), without padding.
#pragma once

#include <berth/io/dataset.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/parallel/pipeline.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/detail/erased_device.hpp>

namespace berth {

/// An image of a `token_batch`.
struct packed_image {
  image_place place;  ///< in the batch
  std::shared_ptr<const image> pixels;
};

/// What `pack_rows` makes. The first four tensors have one element a token.
template <class D>
struct token_batch {
  BOOST_HANA_DEFINE_STRUCT(
      token_batch, (tensor<std::int32_t, D>, ids),
      (tensor<std::int32_t, D>, targets),       ///< the labels, shifted within each sequence
      (tensor<std::int32_t, D>, positions),     ///< within each sequence
      (tensor<std::int64_t, D>, dropout_keys),  ///< without a value, nothing drops out
      (tensor<std::int64_t, D>, n_items),       ///< the loss's divisor; by default `counted`
      (tensor<float, D>, loss_scale),           ///< optional, for f16
      (std::vector<std::int64_t>, lengths),
      (std::int64_t, counted));  ///< the targets that are not ignored

  std::vector<packed_image> images{};  ///< on the host, until a tower takes them
};

namespace detail {

/// The host side of `pack_rows`.
struct packed_rows {
  std::vector<std::int32_t> ids, targets, positions;
  std::vector<i64> keys, lengths;
  i64 counted = 0;
  std::vector<packed_image> images;

  BERTH_LAZY packed_rows(std::span<const token_row> rows, std::span<const u64> seeds);
};

/// `deal_rows` for sequences of these lengths.
BERTH_LAZY std::vector<std::vector<std::size_t>> deal_sizes(std::span<const std::size_t> sizes,
                                                            std::size_t parts);

}  // namespace detail

/// Packs the sequences and copies them to `D`. A seed for each sequence enables LoRA dropout, with
/// masks that do not depend on the packing. Loads the images. Does not wait for the device.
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
      host.counted,
      host.images};
}

/// Partitions sequences into `parts` groups of nearly equal tokens, as positions in `rows`. Groups
/// may be empty.
BERTH_LAZY std::vector<std::vector<std::size_t>> deal_rows(std::span<const token_row> rows,
                                                           std::size_t parts);

namespace detail {

/// A `token_batch` with its device erased.
using any_tokens = token_batch<erased_device>;

/// The `token_batch` in a user's batch, which is one or has one as its member `tokens`.
template <class Batch>
auto& tokens_in(Batch& batch) {
  if constexpr (requires { batch.tokens; })
    return batch.tokens;
  else
    return batch;
}

template <class D>
[[gnu::noinline]] any_tokens erase_tokens(const token_batch<D>& batch) {
  return {retagged<erased_device>(batch.ids),
          retagged<erased_device>(batch.targets),
          retagged<erased_device>(batch.positions),
          retagged<erased_device>(batch.dropout_keys),
          retagged<erased_device>(batch.n_items),
          retagged<erased_device>(batch.loss_scale),
          batch.lengths,
          batch.counted,
          batch.images};
}

/// Copies the batch to `place`, as an `any_tokens`.
BERTH_LAZY erased_value tokens_on(device& place, any_tokens batch);

template <class Batch, class D>
erased_value fetch_tokens(const void* batch) {
  return tokens_on(device_for<D>(), erase_tokens(tokens_in(*static_cast<const Batch*>(batch))));
}

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/token_batch.inl>
#endif
