// GRPO over devices and ranks, on sampled or on given completions. docs/grpo.md is the manual.
#include <berth/io/same_file.hpp>
#include <berth/train/grpo.hpp>
#include <berth/train/save_folder.hpp>

#include "../common/sampling_flags.hpp"
#include "../common/training.hpp"
#include "reward_server.hpp"
#include "rewards.hpp"

using namespace berth;
using examples::training_program;
namespace fs = std::filesystem;

namespace {

constexpr const char* only_given = "With given completions";
constexpr const char* only_sampled = "With a reward";

struct grpo_flags {
  explicit grpo_flags(examples::command_line& flags) {
    flags.section("GRPO");
    flags.number("--beta", beta, 0,
                 "The weight of the KL penalty (default 0; with given completions, 0.04)");
    flags.section(only_sampled);
    flags.choice("--reward", reward, {"exact", "overlap"},
                 "Compare each completion with its prompt's answer_ids");
    flags
        .text("--reward-command", reward_command, "COMMAND",
              "Reads a JSON line per completion, and writes a line with the reward of each")
        .excludes("--reward");
    flags.text("--reward-server", reward_server, "COMMAND",
               "Stays running, and answers a JSON line per step with its rewards");
    flags.number("--reward-timeout", reward_timeout, 0,
                 "Seconds that a step's rewards may take (default 300)");
    sampling.add_to(flags);
    flags.number("--sequences", sampling.options.batch, 1,
                 "Sampled at a time on a device (default 64)");
    flags.section(only_given);
    flags.number("--epsilon", epsilon, 0,
                 "How far the probability ratio may move from 1 (default 0.2)");
    flags
        .path("--gradients", gradients, "FILE",
              "Gets the last step's clipped gradients, as safetensors")
        .excludes("--split-head");
    flags.footer(
        "With given completions, a step takes all of them unless there is a --batch, the run has "
        "4\n"
        "steps by default, and a new adapter's --lora-alpha is its rank.");
  }

  float beta = 0, epsilon = 0.2F;
  std::string reward, reward_command, reward_server;
  double reward_timeout = 300;
  examples::sampling_flags sampling{grpo_options{}.generation};
  fs::path gradients;
};

/// Sampling stops where the trained model will: at its stop tokens, and at the end-of-turn token of
/// the template that made the prompts.
generation_options sampling_for(const training_program& program,
                                examples::sampling_flags sampling) {
  const training_start& start = *program.start;
  fs::path folder = start.adapter ? start.adapter->folder() : "";
  if (start.saved) folder = program.options.out;
  const fs::path tokenizer = token_dataset::tokenizer_folder_of(program.data);
  if (!sampling.ignore_eos && exists(tokenizer)) {
    const std::vector<std::int32_t> known = stop_tokens_of(start.weights, folder);
    std::vector<std::int32_t> more = stop_tokens_of(start.weights, tokenizer);
    std::erase_if(more, [&](std::int32_t id) { return std::ranges::count(known, id) > 0; });
    sampling.stop.insert(sampling.stop.begin(), more.begin(), more.end());
  }
  sampling.options.seed = program.options.batch.seed;
  return sampling.options_for(start.weights, folder);
}

/// A server is told any other reward, and has the last word. It also becomes an observer.
reward_function reward_for(const grpo_flags& asked, training_options& options) {
  reward_function first;
  if (!asked.reward.empty()) first = grpo::built_in_reward(asked.reward);
  if (!asked.reward_command.empty())
    first = grpo::command_reward(asked.reward_command, asked.reward_timeout);
  if (asked.reward_server.empty()) return first;
  const auto server =
      std::make_shared<grpo::reward_server>(asked.reward_server, asked.reward_timeout, first);
  options.observers.push_back(server);
  return [server](const token_dataset& prompts, std::span<const grpo_sample> samples) {
    return server->rewards(prompts, samples);
  };
}

int train_on_sampled(training_program& program, const grpo_flags& asked) {
  if (program.flags.has("--max-length"))
    throw usage_error("--max-length would cut off the prompts' ends; limit --new-tokens instead");
  program.options.names.max_length.clear();
  program.options.measure = " " + asked.reward + asked.reward_command + asked.reward_server;
  program.open();
  const auto require_answers = [&](const token_dataset& prompts) {
    for (std::size_t i = 0; i < prompts.size() && !asked.reward.empty(); ++i)
      grpo::answer_of(prompts, i);
  };
  auto [data, evaluation] = program.read(require_answers, /*labelled=*/false);
  const reward_function reward = reward_for(asked, program.options);
  grpo_job job(program.weights(), program.trained, std::move(data),
               {sampling_for(program, asked.sampling), asked.beta}, program.options,
               std::move(evaluation));
  return job.run(program.load(job.job()), reward);
}

/// Writes the gradients of the run's last step.
class gradient_writer final : public training_observer {
 public:
  /// Throws now if writing `file` would fail, or destroy an input or a result.
  gradient_writer(fs::path file, const training_program& program) : file_(std::move(file)) {
    const training_options& options = program.options;
    const checkpoint& model = program.weights().source().value();
    fs::create_directories(weakly_canonical(fs::absolute(file_)).parent_path());
    std::vector<fs::path> taken = model.files();
    taken.insert(taken.end(), {options.log, options.trace, model.folder() / "config.json",
                               model.folder() / "model.safetensors.index.json"});
    for (const auto& input : options.inputs) taken.push_back(input.second);
    for (const char* name : {"adapter_config.json", "adapter_model.safetensors", "config.json",
                             "model.safetensors", "reference.safetensors", training_state_file}) {
      if (!options.out.empty()) taken.push_back(options.out / name);
    }
    for (const fs::path& other : taken) {
      if (same_file(file_, other))
        throw usage_error("--gradients would overwrite " + other.string() +
                          "; choose another name");
    }
  }

  void on_start(const task_traits& /*task*/, std::int64_t /*done*/, std::int64_t total) override {
    last_ = total;
  }

  void on_step(const step_report& report) override {
    if (report.step != last_) return;
    safetensors_writer writer;
    for (const parameter& each : parameters)
      writer.add(each.name(), each.shape(), [&each] {
        return reshape(from_vector<float, cpu<0>>(each.gradient()), each.shape());
      });
    writer.save(file_);
  }

  parameter_list parameters;

 private:
  fs::path file_;
  std::int64_t last_ = 0;
};

int train_on_given(training_program& program, const grpo_flags& asked) {
  const grpo_loss_options loss{asked.epsilon, program.flags.has("--beta") ? asked.beta : 0.04F};
  program.adapter.alpha_per_rank = 1;
  program.open();
  auto [data, evaluation] = program.read(given_advantages);

  training_options& options = program.options;
  if (!options.steps && !program.flags.has("--epochs")) options.steps = 4;
  if (!program.flags.has("--batch")) {
    options.batch.size = static_cast<std::int64_t>(data.size());
    options.batch.shuffle = false;
    options.names.batch = "a number of completions of";
  }
  options.micro_batches = options.micro_batches.value_or(options.batch.size);
  options.settings["--beta"] = nlohmann::json(loss.beta).dump();
  options.settings["--epsilon"] = nlohmann::json(loss.epsilon).dump();
  options.keep_reference = options.retry_overflow = true;
  options.on_step = [](std::int64_t step, const step_result& result) {
    std::cout << "step " << step << ": loss " << result.loss << ", gradient norm "
              << result.gradient_norm << '\n'
              << std::flush;
  };
  std::shared_ptr<gradient_writer> gradients;
  if (!asked.gradients.empty()) {
    gradients = std::make_shared<gradient_writer>(asked.gradients, program);
    options.observers.push_back(gradients);
    options.automatic.sharding = options.automatic.split_head = false;  // it writes them whole
  }

  training_job job(program.weights(), program.trained, std::move(data), options,
                   std::move(evaluation));
  const decoder_handle model = program.load(job);
  if (gradients) gradients->parameters = model.parameters();
  return job.run(model, *given_grpo_task(job, model, loss));
}

}  // namespace

int main(int argc, char** argv) try {
  training_program program(
      {.name = "grpo",
       .description =
           "Teaches a model to prefer those of its completions that get a higher reward.",
       .data = "Prompts, as prepare.py --prompts writes them. Without a reward: completions, with "
               "input_ids, labels, group and reward",
       .examples = "Prompts",
       .quantize = "nf4"});
  grpo_flags asked(program.flags);
  if (!program.parse(argc, argv)) return 0;
  const bool samples =
      !asked.reward.empty() || !asked.reward_command.empty() || !asked.reward_server.empty();
  if (program.flags.has("--reward-timeout") && asked.reward_command.empty() &&
      asked.reward_server.empty())
    throw usage_error("--reward-timeout requires --reward-command or --reward-server");
  const std::string misplaced = program.flags.first_given_in(samples ? only_given : only_sampled);
  if (!misplaced.empty()) {
    throw usage_error(misplaced + (samples ? " is only for given completions, without a reward"
                                           : " needs --reward or --reward-command"));
  }
  return samples ? train_on_sampled(program, asked) : train_on_given(program, asked);
} catch (const std::exception& error) {
  return examples::failed("grpo", error);
}
