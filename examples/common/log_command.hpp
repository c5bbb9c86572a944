// The observer behind --log-command, by which a tracker such as TensorBoard follows a run.
#pragma once

#include <berth/train/observer.hpp>

#include <nlohmann/json.hpp>

#include "coprocess.hpp"

namespace examples {

/// Gives the command a JSON line for each step, and one for each evaluation.
class log_command final : public berth::training_observer {
 public:
  explicit log_command(const std::string& command) : process_(command, false, 60) {}

  void on_step(const berth::step_report& report) override {
    send(report.step, report.all_metrics(), "");
  }

  void on_evaluation(std::int64_t step, const berth::metric_list& metrics) override {
    send(step, metrics, "eval_");
  }

  void on_end() override try { process_.finish(); } catch (const std::exception& error) {
    throw failure(error);
  }

 private:
  static std::runtime_error failure(const std::exception& error) {
    return std::runtime_error(std::string("the log command ") + error.what());
  }

  void send(std::int64_t step, const berth::metric_list& metrics, const std::string& prefix) try {
    nlohmann::ordered_json line{{"step", step}};
    for (const berth::metric& each : metrics) {
      auto& value = line[prefix + each.name] = each.mean();
      if (each.integer) value = std::llround(each.mean());
    }
    process_.send(line.dump());
  } catch (const std::exception& error) {
    throw failure(error);
  }

  coprocess process_;
};

}  // namespace examples
