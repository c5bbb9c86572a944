// The largest micro-batch of a run, for its plan.
#pragma once

#include <berth/models/costs.hpp>
#include <berth/train/detail/job_state.hpp>

#include <numeric>

namespace berth::detail {

/// More parts keep the devices busier, but tiny ones spend their time reading the weights.
inline std::size_t micro_batches_for(const job_state& job, i64 devices) {
  const i64 own = job.examples_a_rank();
  const i64 own_tokens = own * job.data.tokens() / job.batches.examples();
  const i64 parts = devices == 1 ? 1 : std::clamp(own_tokens / 128, devices, 4 * devices);
  return static_cast<std::size_t>(std::min(own, job.options.micro_batches.value_or(parts)));
}

class workload_search {
 public:
  workload_search(job_state& job, decoder_workload least, std::size_t max_length)
      : job_(job),
        most_(least),
        max_length_(max_length == 0 ? std::numeric_limits<std::size_t>::max() : max_length),
        parts_(least.micro_batches * static_cast<std::size_t>(job.launch.size)) {}

  decoder_workload run() {
    const i64 first = job_.previous ? step_in(*job_.previous) : job_.first_step;
    const i64 total = job_.schedule.total_steps;
    // A last save that has one before it is tried with the step that would follow.
    const bool tries = job_.resumed || job_.saving();
    if (total - first <= (1 << 18) / job_.options.batch.size) {
      for (i64 done = first; done < total; ++done) meet(job_.batches.after(done));
      if (tries) meet(job_.batches.after(std::max(total, job_.first_step)));
    } else {
      meet_longest_examples();
    }
    if (auto& evaluation = job_.evaluation_batches) {
      for (i64 i = 0; i < evaluation->steps_an_epoch(); ++i) meet(evaluation->after(i));
    }
    return most_;
  }

 private:
  token_row met(const token_row& whole) {
    const token_row row = whole.cut_to(max_length_);
    most_.longest = std::max(most_.longest, std::ssize(row.ids));
    for (const row_image& each : row.images)
      most_.largest_image = std::max(most_.largest_image, each.place.tokens());
    return row;
  }

  void meet(batch_rows step) {
    for (token_row& row : step.rows) row = met(row);
    for (const batch_rows& part : step.share(parts_)) {
      most_.tokens = std::max(most_.tokens, part.tokens());
      most_.counted = std::max(most_.counted, part.counted());
      i64 image_tokens = 0;
      for (const token_row& row : part.rows) image_tokens += row.image_tokens();
      most_.image_tokens = std::max(most_.image_tokens, image_tokens);
    }
  }

  /// For too many steps to go through. Each example goes to the lightest part, so no part exceeds
  /// the mean by more than an example, and no step exceeds that of the longest examples.
  void meet_longest_examples() {
    const batch_options& batch = job_.options.batch;
    std::vector<std::size_t> lengths(static_cast<std::size_t>(job_.batches.examples()));
    for (std::size_t i = 0; i < job_.data.size(); ++i)
      lengths[i / static_cast<std::size_t>(batch.rows_an_example)] += met(job_.data[i]).ids.size();
    std::ranges::sort(lengths, std::greater<>());
    lengths.resize(std::min(static_cast<std::size_t>(batch.size), lengths.size()));
    const std::size_t sum = std::accumulate(lengths.begin(), lengths.end(), std::size_t{0});
    most_.tokens = most_.counted = static_cast<i64>(
        lengths.size() <= parts_ ? lengths[0] : (sum - lengths[0]) / parts_ + lengths[0]);
    if (most_.largest_image > 0) most_.image_tokens = most_.tokens;
  }

  job_state& job_;
  decoder_workload most_;
  std::size_t max_length_, parts_;
};

}  // namespace berth::detail
