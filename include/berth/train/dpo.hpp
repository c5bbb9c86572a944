// Direct preference optimization.
#pragma once

#include <berth/train/training_job.hpp>

namespace berth {

/// `options` for a job on preference pairs: an example is two sequences, the loss is the mean over
/// pairs, the reference policy is kept, and, as in TRL, adapters apply no dropout.
BERTH_LAZY training_options for_dpo(training_options options);

/// Throws a `file_error` that names the line, unless `data` consists of text-only pairs: a chosen
/// sequence and then its rejected one, with the keys `pair` and `chosen`.
BERTH_LAZY void require_pairs(const token_dataset& data);

/// The sigmoid loss of DPO, for a job with the options of `for_dpo`. A pair's margin is `beta`
/// times the log-ratio of policy to reference for the chosen answer, less that for the rejected
/// one. The metrics are "margin", its mean, and "accuracy", the share of positive margins.
BERTH_LAZY std::unique_ptr<basic_task> dpo_task(const training_job& job,
                                                const decoder_handle& model, float beta = 0.1F);

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/dpo.inl>
#endif
