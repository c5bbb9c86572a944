// The routers' auxiliary loss in a job's step, and what the log says of them.
#pragma once

#include <berth/nn/routing.hpp>
#include <berth/train/detail/job_state.hpp>
#include <berth/train/detail/ranks.hpp>

#include <numeric>

namespace berth::detail {

/// Watches the passes of a step with so many tokens on all ranks. It does nothing for a dense
/// model.
class step_routers {
 public:
  step_routers(const job_state& job, i64 tokens) {
    const auto terms = static_cast<double>(job.weights.expert_layers() * larger<i64>(tokens, 1));
    if (terms > 0) watch_.emplace(static_cast<float>(job.router_loss() / terms));
  }

  /// All ranks call this. Waits.
  nlohmann::ordered_json figures(device& home) const {
    if (!watch_) return nlohmann::ordered_json::object();
    const router_report seen = watch_->report([&](std::vector<float>& numbers) {
      const array own = upload(home, dtype::f32, {numbers.size()}, numbers.data());
      download(numbers.data(), ranks_of(home).run({}, own));
    });
    double busiest = 0;
    i64 idle = 0;
    for (const std::vector<i64>& layer : seen.tokens) {
      const auto all = static_cast<double>(larger<i64>(std::reduce(layer.begin(), layer.end()), 1));
      busiest =
          larger(busiest, static_cast<double>(std::ranges::max(layer) * std::ssize(layer)) / all);
      idle += std::ranges::count(layer, 0);
    }
    return {{"router_loss", seen.loss},
            {"pooled_router_loss", seen.pooled_loss},
            {"busiest_expert", busiest},
            {"idle_experts", idle}};
  }

 private:
  std::optional<router_watch> watch_;
};

}  // namespace berth::detail
