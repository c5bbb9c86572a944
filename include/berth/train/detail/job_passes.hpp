// A job's pipeline with its batch and its device erased.
#pragma once

#include <berth/models/token_batch.hpp>
#include <berth/parallel/pipeline.hpp>
#include <berth/train/detail/job_task.hpp>

namespace berth::detail {

/// A rank's part of a step, or of an evaluation.
struct pass_request {
  std::vector<batch_rows> micro_batches;
  i64 divisor = 1;  ///< of every loss
  array loss_scale{};
  const pipeline_options* training = nullptr;  ///< null for forward passes alone
};

struct job_passes {
  device* home;
  std::function<array(const pass_request&)> sum_of_losses;
};

struct nothing_to_prepare {
  template <class Batches>
  void operator()(Batches& /*batches*/, const std::vector<batch_rows>& /*rows*/) const {}
};

template <class Batch, class D, class Prepare = nothing_to_prepare>
[[gnu::noinline]] job_passes passes_of(const pipeline<Batch, tensor<float, D>>& model,
                                       Prepare prepare = {}) {
  return {&device_for<D>(), [model, prepare](const pass_request& request) mutable {
            std::vector<Batch> batches(request.micro_batches.size());
            for (std::size_t i = 0; i < batches.size(); ++i) {
              const batch_rows& rows = request.micro_batches[i];
              tokens_in(batches[i]) = pack_rows<D>(rows.rows, rows.dropout_seeds);
            }
            prepare(batches, request.micro_batches);
            const auto divisor = full<i64, D>({}, request.divisor);
            for (Batch& batch : batches) {
              tokens_in(batch).n_items = divisor;
              tokens_in(batch).loss_scale = access::make<float, D>(request.loss_scale);
            }
            if (request.training != nullptr)
              return access::of(model.train(batches, *request.training)).value;
            auto sum = zeros<float, D>({});
            for (const auto& loss : model.forward(batches)) sum += loss;
            return access::of(sum).value;
          }};
}

}  // namespace berth::detail
