// A batch's tokens with their device erased.
#pragma once

#include <berth/models/token_batch.hpp>
#include <berth/tensor/detail/stand_in.hpp>

namespace berth::detail {

using any_tokens = token_batch<stand_in>;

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
  return {retagged<stand_in>(batch.ids),
          retagged<stand_in>(batch.targets),
          retagged<stand_in>(batch.positions),
          retagged<stand_in>(batch.dropout_keys),
          retagged<stand_in>(batch.n_items),
          retagged<stand_in>(batch.loss_scale),
          batch.lengths,
          batch.counted,
          batch.images};
}

}  // namespace berth::detail
