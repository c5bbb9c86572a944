// The task of a job that learns from its rows as they are.
#pragma once

#include <berth/train/detail/job_passes.hpp>
#include <berth/train/detail/job_state.hpp>
#include <berth/train/detail/ranks.hpp>

namespace berth::detail {

/// Every rank has all rows, so the host knows this count over ranks and micro-batches.
inline i64 items_in(const job_state& job, const batch_rows& rows) {
  return job.options.mean == mean_over::tokens ? rows.counted() : rows.examples();
}

inline std::vector<batch_rows> own_share(const job_state& job, batch_rows rows, bool drops_out) {
  if (!drops_out) rows.dropout_seeds.clear();
  return rows.share(job.micro_batches, job.launch.rank, job.launch.size);
}

/// The mean over the evaluation's rows, on all ranks. Waits.
inline double evaluation_loss(job_state& job, const job_passes& passes) {
  const rank_group ranks = ranks_of(*passes.home);
  double sum = 0;
  i64 items = 0;
  for (i64 i = 0; i < job.evaluation_batches->steps_an_epoch(); ++i) {
    const batch_rows rows = job.evaluation_batches->after(i);
    items += items_in(job, rows);
    float part = 0;
    download(&part, ranks.run({}, passes.sum_of_losses({own_share(job, rows, false)})));
    sum += part;
  }
  return sum / static_cast<double>(std::max<i64>(items, 1));
}

/// Both arguments must outlive it.
inline job_task task_on_given_rows(job_state& job, const job_passes& passes) {
  const auto work_on = [&](const batch_rows& rows) {
    const bool drops_out = job.model.lora && job.model.lora->dropout > 0;
    const auto run = [&passes, own = own_share(job, rows, drops_out), items = items_in(job, rows)](
                         const array& scale, const pipeline_options& training) {
      return passes.sum_of_losses({own, items, scale, &training});
    };
    return step_work{run, rows.tokens(), rows.counted()};
  };
  const i64 width = job.options.batch.rows_an_example;
  return {passes.home, work_on, [&] { return evaluation_loss(job, passes); },
          width == 1 ? "rows" : text("examples of ", width, " rows")};
}

}  // namespace berth::detail
