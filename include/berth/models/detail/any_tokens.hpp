// A batch's tokens with their device erased.
#pragma once

#include <berth/models/token_batch.hpp>
#include <berth/tensor/detail/erased_device.hpp>

namespace berth::detail {

using any_tokens = token_batch<erased_device>;

/// The batch's `token_batch`, as constant as the batch is.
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

}  // namespace berth::detail
