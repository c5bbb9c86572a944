// The task of a job that learns from its rows as they are.
#pragma once

#include <berth/train/detail/job_passes.hpp>
#include <berth/train/detail/job_state.hpp>
#include <berth/train/detail/read_ahead.hpp>
#include <berth/train/detail/together.hpp>

namespace berth::detail {

/// Every rank has all rows, so the host knows this count over ranks and micro-batches.
inline i64 items_in(const job_state& job, const batch_rows& rows) {
  return job.options.mean == mean_over::tokens ? rows.counted() : rows.examples();
}

inline read_ahead shares_of(const job_state& job, bool drops_out) {
  return read_ahead([&job, drops_out](batch_rows rows) {
    if (!drops_out) rows.dropout_seeds.clear();
    return rows.share(job.micro_batches, job.launch.rank, job.launch.size);
  });
}

/// An image that one rank cannot read stops all of them, so that the run can still be saved.
inline std::shared_ptr<const loaded_share> own_share(read_ahead& shares, const batch_rows& step,
                                                     device& home) {
  if (!has_images(step)) return shares.take(step);
  std::shared_ptr<const loaded_share> own;
  fail_together(home, [&] { own = shares.take(step); });
  return own;
}

/// The mean over the evaluation's rows, on all ranks, or nothing after a signal. Waits.
inline std::optional<double> evaluation_loss(job_state& job, const job_passes& passes) {
  const rank_group ranks = ranks_of(*passes.home);
  epoch_batches& steps = job.evaluation_batches.value();
  read_ahead shares = shares_of(job, false);
  double sum = 0;
  i64 items = 0;
  for (i64 i = 0; i < steps.steps_an_epoch(); ++i) {
    if (agreed_signal(*passes.home) != 0) return {};
    const batch_rows rows = steps.after(i);
    const auto own = own_share(shares, rows, *passes.home);
    if (i + 1 < steps.steps_an_epoch()) shares.expect(steps.after(i + 1));
    items += items_in(job, rows);
    float part = 0;
    download(&part, ranks.run({}, passes.sum_of_losses({own->parts})));
    sum += part;
  }
  return sum / static_cast<double>(std::max<i64>(items, 1));
}

/// Both arguments must outlive it.
inline job_task task_on_given_rows(job_state& job, const job_passes& passes) {
  const auto shares = std::make_shared<read_ahead>(shares_of(job, job.drops_out()));
  const auto work_on = [&, shares](const batch_rows& rows) {
    const auto run = [&passes, own = own_share(*shares, rows, *passes.home),
                      items = items_in(job, rows)](const array& scale,
                                                   const pipeline_options& training) {
      return passes.sum_of_losses({own->parts, items, scale, &training});
    };
    return step_work{.passes = run,
                     .tokens = rows.tokens(),
                     .counted = rows.counted(),
                     .has_images = has_images(rows)};
  };
  const i64 width = job.options.batch.rows_an_example;
  return {.home = passes.home,
          .work_on = work_on,
          .evaluate = [&] { return evaluation_loss(job, passes); },
          .examples = width == 1 ? "rows" : text("examples of ", width, " rows"),
          .expect = [shares](const batch_rows& rows) { shares->expect(rows); }};
}

}  // namespace berth::detail
