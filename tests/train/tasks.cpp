// `training_job` with tasks, optimizers and observers from outside the library.
#include <berth/berth.hpp>
#include <berth/models/families.hpp>
#include <berth/train/dpo.hpp>

#include <nlohmann/json.hpp>

#include "support/prompts.hpp"
#include "support/test.hpp"

using namespace berth;
using namespace testing;

namespace {

using job_model = decoder<any_family, float, cpu<0>>;

const auto label_log_probs = [](const auto& hidden, const auto& head, const auto& tokens) {
  return token_log_probs(hidden, head, tokens.targets);
};

template <class D>
struct taught {
  BOOST_HANA_DEFINE_STRUCT(taught, (token_batch<D>, tokens), (tensor<float, D>, teacher));
};

const auto squared_gap = [](const auto& hidden, const auto& head, const auto& batch) {
  const auto gap = label_log_probs(hidden, head, batch.tokens) - batch.teacher;
  return sum(gap * gap);
};

template <class S, class T>
class distillation : public training_task<S> {
 public:
  distillation(const auto& student, const auto& teacher)
      : student_(student.template make_pipeline<taught<S>>(averaged(squared_gap))),
        teacher_(teacher.make_pipeline(label_log_probs)) {}

  void next_batch(task_batch& batch) override { targets_ = teacher_.forward(batch.pack<T>()); }

  tensor<float, S> loss(const task_batch& batch, const tensor<float, S>& loss_scale,
                        const pipeline_options& options) override {
    return student_.train(with_targets(batch.pack(loss_scale)), options);
  }

  metric_list evaluate(const task_batch& batch) override {
    double sum = 0;
    for (const auto& part : student_.forward(with_targets(batch.pack<S>()))) sum += to_scalar(part);
    return {batch.loss_metric(sum)};
  }

 private:
  std::vector<taught<S>> with_targets(const std::vector<token_batch<S>>& parts) const {
    std::vector<taught<S>> all(parts.size());
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = {parts[i], transfer<S>(targets_[i])};
    return all;
  }

  pipeline<taught<S>, tensor<float, S>> student_;
  pipeline<token_batch<T>, tensor<float, T>> teacher_;
  std::vector<tensor<float, T>> targets_;
};

struct early_stopping : training_observer {
  void on_evaluation(std::int64_t /*step*/, const metric_list& metrics) override {
    losses.push_back(metrics[0].mean());
  }

  std::optional<int> stop_request() const override {
    if (losses.empty() || losses.back() > losses.front() / 2) return {};
    return 0;
  }

  std::vector<double> losses;
};

struct loss_recorder : training_observer {
  void on_step(const step_report& report) override { losses.push_back(report.result.loss); }

  std::vector<double> losses;
};

decoder_weights<any_family> job_weights() { return checkpoint(fixtures() / "models/qwen3"); }

token_dataset job_data() { return token_dataset(fixtures() / "dpo/qwen3/data.jsonl"); }

std::vector<double> values_of(const parameter_list& parameters) {
  std::vector<double> all;
  for (const parameter& each : parameters) {
    for (const float value : each.values()) all.push_back(value);
  }
  return all;
}

}  // namespace

TEST_CASE("a job with SGD takes the steps of a hand-written loop, also over a resume") {
  const auto weights = job_weights();
  const decoder_options trained{.lora = lora_options{}};
  const sgd_options momentum{.learning_rate = 0.1, .momentum = 0.9};

  const job_model by_hand(weights, trained);
  const std::vector<double> start = values_of(by_hand.parameters());
  const token_dataset data = job_data();
  epoch_batches batches(data, {.size = 2});
  sgd optimizer(by_hand.parameters(), momentum);
  for (int step = 0; step < 4; ++step) {
    by_hand.make_pipeline().train({pack_rows<cpu<0>>(batches.after(step).rows)});
    optimizer.step();
    optimizer.zero_grad();
  }
  const std::vector<double> want = values_of(by_hand.parameters());
  REQUIRE(largest_error(want, start) > 1e-3);

  const scratch_folder folder;
  training_options options{
      .batch = {.size = 2}, .clip = 0, .out = folder.path(), .resume = true, .output = nullptr};
  const auto weights_after = [&](std::int64_t steps) {
    options.steps = steps;
    training_job job(weights, trained, job_data(), options);
    const job_model model(weights, job.plan<cpu<0>>(dtype::f32));
    job.run(model);
    return values_of(model.parameters());
  };
  options.custom_optimizer = optimizer_of<sgd>(momentum);
  weights_after(2);
  CHECK(largest_error(weights_after(4), want) < 1e-6);
  options.custom_optimizer.reset();
  check_mentions(message_of<file_error>([&] { weights_after(5); }), {"another model or optimizer"});
}

TEST_CASE("a task of one's own distils a teacher on another device, until an observer stops it") {
  const auto weights = job_weights();
  const peft_adapter tuned(fixtures() / "train/qwen3/adapter");
  const decoder<any_family, float, cpu<1>> teacher(weights, {.adapter = &tuned});
  const scratch_folder folder;
  const auto stopping = std::make_shared<early_stopping>();
  token_dataset few;
  const token_dataset all = job_data();
  for (std::size_t i = 0; i < 2; ++i) few.add(all[i]);
  const training_options options{.steps = 100,
                                 .micro_batches = 2,
                                 .out = folder.path(),
                                 .evaluate_every = 2,
                                 .output = nullptr,
                                 .observers = {stopping}};

  training_job job(weights, {.lora = lora_options{}}, few, options, few);
  const decoder<any_family, float, cpu<0>> student(weights, job.plan<cpu<0>>(dtype::f32));
  distillation<cpu<0>, cpu<1>> task(student, teacher);
  const int exit_code = job.run(student, task);

  CHECK(exit_code == 0);
  CHECK(stopping->losses.back() <= stopping->losses.front() / 2);
  CHECK(stopping->losses.size() < 50);
  CHECK(training_state(folder.path() / "training_state.safetensors").note("step") ==
        std::to_string(2 * stopping->losses.size()));
}

TEST_CASE("an objective with a batch of its own and a reference policy takes dpo_task's steps") {
  const auto weights = job_weights();
  const auto losses_of = [&](const std::function<void(training_job&, const job_model&)>& train) {
    const auto recorder = std::make_shared<loss_recorder>();
    training_job job(
        weights, {.lora = lora_options{}}, job_data(),
        for_dpo({.batch = {.size = 32}, .steps = 2, .output = nullptr, .observers = {recorder}}));
    train(job, job_model(weights, job.plan<cpu<0>>(dtype::f32)));
    return recorder->losses;
  };
  const auto margins = [](const auto& hidden, const auto& head, const taught<cpu<0>>& batch) {
    const auto sequence = cumsum(batch.tokens.positions == 0) - 1;
    const auto sums = index_add(zeros<float, cpu<0>>({batch.tokens.lengths.size()}), 0, sequence,
                                label_log_probs(hidden, head, batch.tokens));
    const auto answers = split(reshape(sums, {-1, 2}), 1, 2);
    return answers[0] - answers[1];
  };
  const auto want = losses_of([&](training_job& job, const job_model& model) {
    const auto scorer = model.make_pipeline<taught<cpu<0>>>(margins);
    const auto loss = [&](const auto& hidden, const auto& head, const auto& batch) {
      return sum(log(1 + exp(0.1F * (batch.teacher - margins(hidden, head, batch)))));
    };
    job.run<taught<cpu<0>>>(model, loss, [&](auto& batches, const auto& /*rows*/) {
      job.with_reference([&] {
        const auto reference = scorer.forward(batches);
        for (std::size_t i = 0; i < batches.size(); ++i) batches[i].teacher = reference[i];
      });
    });
  });
  REQUIRE(std::abs(want.at(1) - std::log(2)) > 1e-3);
  const auto got = losses_of(
      [](training_job& job, const job_model& model) { job.run(model, *dpo_task(job, model)); });
  CHECK(largest_error(got, want) < 1e-5);
}
