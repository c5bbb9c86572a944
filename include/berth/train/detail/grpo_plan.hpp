// What a step of GRPO costs: it generates and trains in turn.
#pragma once

#include <berth/models/costs.hpp>
#include <berth/models/detail/model_ends.hpp>
#include <berth/models/generate.hpp>
#include <berth/train/detail/job_state.hpp>

namespace berth::detail {

class grpo_plan {
 public:
  grpo_plan(const job_state& job, const generation_options& options)
      : job_(job), options_(options) {
    for (const token_dataset* data : {&job.data, job.evaluation ? &*job.evaluation : nullptr}) {
      for (std::size_t row = 0; data != nullptr && row < data->size(); ++row) {
        lengths_.push_back(std::ssize((*data)[row].ids));
        if (lengths_.back() <= longest_) continue;
        longest_ = lengths_.back();
        origin_ = data->origin(row);
      }
    }
  }

  /// Enough to keep the devices busy, and each of a few thousand tokens at most.
  i64 micro_batches(i64 devices) const {
    const i64 most_rows = larger<i64>(4096 / longest_row(), 1);
    const i64 parts = larger(devices == 1 ? 1 : 2 * devices, divide_up(rows(), most_rows));
    return smaller(rows(), job_.options.micro_batches.value_or(parts));
  }

  attention_bounds largest_micro_batch() const {
    return {longest_row(), rows_each() * longest_row()};
  }

  model_cost costs(dtype type, device_kind kind, std::size_t devices) const {
    const i64 tokens = largest_micro_batch().tokens;
    model_cost both =
        decoder_costs(job_.weights, job_.model,
                      {type, kind, job_.micro_batches, tokens, rows_each() * options_.new_tokens,
                       longest_row(), job_.optimizer_shards()});
    // The terms of the loss, and the rollouts' own tensors.
    both.head.scratch += static_cast<std::size_t>(64 * tokens);
    both.side_bytes += static_cast<std::size_t>(16 * tokens);
    // A trained head's gradient is made in a buffer of its own.
    if (const model_ends ends(job_.weights, job_.model); ends.trains_head)
      both.head.scratch += static_cast<std::size_t>(4 * ends.extents.elements());

    std::vector<i64> prompts = lengths_;
    std::sort(prompts.begin(), prompts.end(), std::greater<>());
    prompts.resize(std::min(prompts.size(), static_cast<std::size_t>(most_prompts())));
    const model_cost sampling =
        generation_costs(job_.weights, job_.model, options_, {type, kind, devices, prompts});
    const auto join = [](part_cost& part, const part_cost& other) {
      part.cache = other.cache;
      part.scratch = std::max(part.scratch, other.scratch);
    };
    join(both.embedding, sampling.embedding);
    join(both.head, sampling.head);
    join(both.each_device, sampling.each_device);
    for (std::size_t i = 0; i < both.blocks.size(); ++i) join(both.blocks[i], sampling.blocks[i]);
    return both;
  }

  /// For a plan that does not fit.
  std::string basis() const {
    return text("the plan is for ", options_.samples, " samples of ", options_.new_tokens,
                " new tokens after the longest prompt, which has ", longest_, " (", origin_, ")");
  }

 private:
  i64 rows() const { return job_.examples_a_rank() * options_.samples; }
  i64 rows_each() const { return divide_up(rows(), static_cast<i64>(job_.micro_batches)); }
  i64 longest_row() const { return longest_ + options_.new_tokens; }

  /// An evaluation may have more rows than the data has.
  i64 most_prompts() const { return divide_up(job_.options.batch.size, job_.launch.size); }

  const job_state& job_;
  const generation_options& options_;
  std::vector<i64> lengths_;
  i64 longest_ = 0;
  std::string origin_;
};

}  // namespace berth::detail
