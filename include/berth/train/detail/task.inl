// The fine-tuning task, and what a model adds to any task.
#pragma once

#include <berth/nn/routing.hpp>
#include <berth/train/detail/ranks.hpp>
#include <berth/train/task.hpp>

#include <deque>
#include <future>
#include <numeric>

namespace berth {
namespace detail {

class next_token_task final : public basic_task {
 public:
  explicit next_token_task(const decoder_handle& model)
      : basic_task(model.home(), {}),
        stages_(model.core->with_next_token_loss(
            model.core->with_blocks(model.core->with_embedding({}, model.sites), model.sites),
            model.sites)) {}

  array erased_loss(const task_batch& batch, const array& loss_scale,
                    const pipeline_options& options) override {
    const std::vector<any_tokens> packed = [&] {
      const erased_device_scope scope(home());
      return batch.pack(access::make<float, erased_device>(loss_scale));
    }();
    return total_of(home(), stages_.run(addresses_of(packed), options, batch.training));
  }

  metric_list evaluate(const task_batch& batch) override {
    float sum = 0;
    download(&sum, erased_loss(batch, {}, {}));
    return {batch.loss_metric(sum)};
  }

 private:
  stage_list stages_;
};

/// A rank's micro-batches, with their images decoded.
struct loaded_batches {
  explicit loaded_batches(std::vector<batch_rows> own) : parts(std::move(own)) {
    for (batch_rows& part : parts) {
      for (token_row& row : part.rows) {
        if (row.images.empty()) continue;
        std::vector<row_image>& loaded = images.emplace_back();
        for (const row_image& each : row.images)
          loaded.push_back({each.place, [pixels = each.load()] { return pixels; }});
        row.images = loaded;
      }
    }
  }

  std::vector<batch_rows> parts;
  std::deque<std::vector<row_image>> images;  ///< the sequences point into these
};

class model_task final : public basic_task {
 public:
  model_task(basic_task& task, const parameter_list& parameters, i64 expert_layers,
             double router_loss)
      : basic_task(task.home(), task.traits()),
        task_(task),
        expert_layers_(expert_layers),
        router_loss_(router_loss) {
    std::ranges::copy_if(parameters, std::back_inserter(tower_), in_tower, &parameter::name);
  }

  void next_batch(task_batch& batch) override {
    routers_.reset();
    images_.reset();
    if (has_images(batch))
      load_images(batch);
    else
      batch.unused = tower_;
    task_.next_batch(batch);
    const auto terms = static_cast<double>(expert_layers_ * larger<i64>(batch.trained_tokens, 1));
    if (batch.training && terms > 0) routers_.emplace(static_cast<float>(router_loss_ / terms));
  }

  void prefetch(const task_batch& batch) override {
    task_.prefetch(batch);
    if (!has_images(batch)) return;
    prefetched_[batch.training ? 1 : 0] = {
        batch.rows.dropout_seeds, std::async(std::launch::async, [own = batch.micro_batches] {
          return std::make_unique<loaded_batches>(own);
        })};
  }

  array erased_loss(const task_batch& batch, const array& loss_scale,
                    const pipeline_options& options) override {
    return task_.erased_loss(batch, loss_scale, options);
  }

  metric_list evaluate(const task_batch& batch) override { return task_.evaluate(batch); }

  metric_list metrics() override {
    metric_list all = task_.metrics();
    if (!routers_) return all;
    const router_report seen = routers_->report([&](std::vector<float>& numbers) {
      const array own = upload(home(), dtype::f32, {numbers.size()}, numbers.data());
      download(numbers.data(), ranks_of(home()).run({}, own));
    });
    routers_.reset();
    double busiest = 0, idle = 0;
    for (const std::vector<i64>& layer : seen.tokens) {
      const i64 routed = larger<i64>(std::reduce(layer.begin(), layer.end()), 1);
      busiest = larger(busiest, static_cast<double>(std::ranges::max(layer) * std::ssize(layer)) /
                                    static_cast<double>(routed));
      idle += static_cast<double>(std::ranges::count(layer, 0));
    }
    all.insert(all.end(), {{"router_loss", seen.loss},
                           {"pooled_router_loss", seen.pooled_loss},
                           {"busiest_expert", busiest},
                           {.name = "idle_experts", .sum = idle, .integer = true}});
    return all;
  }

 private:
  struct prefetched {
    std::vector<u64> seeds;  ///< they identify the batch, as each is a position in the run
    std::future<std::unique_ptr<loaded_batches>> images;
  };

  static bool has_images(const task_batch& batch) {
    return std::ranges::any_of(batch.rows.rows,
                               [](const token_row& row) { return !row.images.empty(); });
  }

  /// An image that one rank cannot read stops all ranks, so that the run can still be saved.
  void load_images(task_batch& batch) {
    prefetched& ahead = prefetched_[batch.training ? 1 : 0];
    fail_together(home(), [&] {
      images_ = ahead.images.valid() && ahead.seeds == batch.rows.dropout_seeds
                    ? ahead.images.get()
                    : std::make_unique<loaded_batches>(batch.micro_batches);
    });
    batch.micro_batches = images_->parts;
  }

  basic_task& task_;
  i64 expert_layers_;
  double router_loss_;
  std::optional<router_watch> routers_;
  parameter_list tower_;
  std::unique_ptr<loaded_batches> images_;  ///< of the current batch
  std::array<prefetched, 2> prefetched_;    ///< for evaluation, and for training
};

BERTH_OUT_OF_LINE std::unique_ptr<basic_task> with_model_needs(basic_task& task,
                                                               const parameter_list& parameters,
                                                               i64 expert_layers,
                                                               double router_loss) {
  return std::make_unique<model_task>(task, parameters, expert_layers, router_loss);
}

}  // namespace detail

BERTH_OUT_OF_LINE std::unique_ptr<basic_task> finetune_task(const decoder_handle& model) {
  return std::make_unique<detail::next_token_task>(model);
}

}  // namespace berth
