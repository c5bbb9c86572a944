// Counts the fused loss with a trained head of 256,000 x 4,096, on one GPU and sharded over eight.
#pragma once

#include <berth/parallel/split_loss.hpp>
#include <berth/tensor/create.hpp>

#include "timed_gpu.hpp"

namespace ledger {

struct head_count {
  account busiest;
  double peak_bytes = 0;     ///< of the fullest GPU
  double summary_bytes = 0;  ///< that cross between all GPUs within the loss
  double hidden_bytes = 0;   ///< that cross in summing the hidden states' gradient
  i64 host_waits = 0;
};

/// The hidden states are on every GPU before, and so is their gradient after.
template <class... D>
head_count count_split_head(int capability) {
  using namespace berth;
  constexpr i64 rows = 8192, depth = 4096, vocabulary = 256'000,
                each = vocabulary / i64{sizeof...(D)};
  using first = detail::first_of<D...>;
  const std::vector gpus{&static_cast<timed_gpu&>(detail::device_for<D>())...};
  const auto hidden = replicate<D...>(zeros<bf16, first>({rows, depth}));
  const auto labels = replicate<D...>(zeros<i64, first>({rows}));
  const sharded<bf16, D...> head(0, zeros<bf16, D>({each, depth})...);
  const spread_loss_buffers<partial<bf16, D...>, D...> to{
      .loss = as_partial(zeros<float, D>({})...),
      .d_input = as_partial(zeros<bf16, D>({rows, depth})...),
      .d_weight = {0, zeros<float, D>({each, depth})...}};
  for (timed_gpu* target : gpus) {
    target->start(capability);
    target->reset_peak();
  }

  head_count out;
  if constexpr (sizeof...(D) == 1) {
    linear_cross_entropy_into(join_on<first>(hidden), part_on<first>(head), join_on<first>(labels),
                              {.loss = detail::access::part<first>(to.loss),
                               .d_input = detail::access::part<first>(to.d_input),
                               .d_weight = part_on<first>(to.d_weight)});
  } else {
    linear_cross_entropy_into(hidden, head, labels, to);
    for (const timed_gpu* target : gpus) out.summary_bytes += target->received_bytes;
    replicate(to.d_input);
  }
  out.hidden_bytes = -out.summary_bytes;
  for (timed_gpu* target : gpus) {
    if (target->counted().all.seconds > out.busiest.all.seconds) out.busiest = target->counted();
    out.peak_bytes = std::max(out.peak_bytes, static_cast<double>(target->memory().peak));
    out.hidden_bytes += target->received_bytes;
    out.host_waits += target->host_waits;
  }
  return out;
}

}  // namespace ledger
