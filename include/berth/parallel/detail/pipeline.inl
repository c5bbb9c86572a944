// Keeping and running a pipeline's stages.
#pragma once

#include <berth/parallel/detail/pipeline_run.hpp>
#include <berth/parallel/pipeline.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE stage_list::stage_list(const stage_list& earlier, erased_stage last)
    : stages(earlier.stages) {
  stages.push_back(std::move(last));
}

BERTH_OUT_OF_LINE std::vector<stage_result> stage_list::run(const std::vector<const void*>& batches,
                                                            const pipeline_options& options,
                                                            bool train) const {
  return pipeline_run(stages, batches, options, train).run();
}

BERTH_OUT_OF_LINE array total_of(device& place, const std::vector<stage_result>& losses) {
  array total = filled(place, dtype::f32, {}, 0.0F);
  for (const stage_result& loss : losses)
    map_into(total, formula::add, total, reshaped(loss.tensors[0].value, {}));
  return total;
}

}  // namespace berth::detail
