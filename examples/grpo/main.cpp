// GRPO on a quantized model with an adapter, over devices and ranks. docs/grpo.md is the manual.
#include <csignal>

#include "../sampling_flags.hpp"
#include "settings.hpp"

using namespace berth;

namespace {

constexpr const char* only_given = "With given completions";
constexpr const char* only_sampled = "With a reward";

void describe(CLI::App& app, grpo::settings& s, examples::sampling_flags& sampling) {
  const examples::flags add(app);
  training_options& run = s.training;
  add.section("Model and data");
  add.text("--model", s.model, "DIR", "A Hugging Face checkpoint folder, or an adapter's")
      ->required();
  add.text("--data", s.data, "FILE",
           "Prompts, as prepare.py --prompts writes them. Without a reward: completions, with "
           "input_ids, labels, group and reward")
      ->required();
  add.text("--adapter", s.adapter, "DIR", "Start from this PEFT adapter");
  add.quantize(
      s.quantize,
      "Quantize a plain checkpoint while loading (default: as the adapter was trained, else nf4)");
  add.text("--devices,--device", s.devices, "LIST",
           "Each rank's: auto (default), cuda:0,cuda:1, cpu:0, ...; only one without a reward");
  add.compute_type(s.type);

  add.section("Training");
  add.number("--steps", run.steps, 0, "The run's total (default: one epoch; without a reward, 4)");
  add.number("--lr", run.optimizer.learning_rate, 0, "AdamW's learning rate (default 1e-5)");
  add.text("--beta", s.beta, "N",
           "The weight of the distance from the model as the run finds it (default 0; without a "
           "reward, 0.04)");
  add.text("--out", run.out, "DIR", "Gets the PEFT adapter and the training state");
  add.saving(run.save_every, run.save_minutes);
  app.add_flag("--resume", run.resume, "Continue from the save in --out, if there is one")
      ->needs("--out");
  add.text("--log", run.log, "FILE", "A JSON line a step, with any mean reward");

  add.section(only_sampled);
  add.text("--reward", s.reward, "", "Compare each completion with its row's answer_ids")
      ->check(CLI::IsMember({"exact", "overlap"}));
  add.text("--reward-command", s.reward_command, "COMMAND",
           "Reads a JSON line a completion, and writes a line with the reward of each")
      ->excludes("--reward");
  add.number("--reward-timeout", s.reward_timeout, 0, "Seconds that it may take (default 300)")
      ->needs("--reward-command");
  sampling.add_to(app);
  add.number("--batch", run.batch.size, 1, "Prompts a step, over all ranks (default 8)");
  add.number("--sequences", sampling.options.batch, 1,
             "Sampled at a time on a device (default 64)");
  add.number("--epochs", run.epochs, 1, "Passes over the prompts")->excludes("--steps");
  add.number("--warmup", run.warmup, 0, "Steps over which the rate rises, or below 1 their share");
  add.schedule(run.decay);
  add.number("--clip", run.clip, 0, "Largest gradient norm, or 0 for no clipping (default 1)");
  add.number("--lora-rank", s.lora_rank, 1, "Rank of a new adapter (default 16)")
      ->excludes("--adapter");
  app.add_flag("!--no-shuffle", run.batch.shuffle, "Take the prompts in file order");
  add.number("--seed", run.batch.seed, 0, "Of shuffling, sampling and a new adapter (default 0)");
  add.split(s.split, s.max_memory);
  add.number("--micro-batches", run.micro_batches, 1,
             "Parts in which a rank trains on its samples");
  app.add_flag("--recompute", s.recompute, "Save memory by running each block again");
  app.add_flag("--shard-optimizer", run.shard_optimizer,
               "Keep only each rank's share of AdamW's state on that rank");
  add.text("--eval", s.eval, "FILE", "Other prompts, whose mean reward is measured first and last");
  add.number("--eval-every", run.evaluate_every, 0, "...and every N steps")->needs("--eval");
  app.add_flag("--keep-best", run.keep_best, "Keep the save with the best --eval in OUT/best")
      ->needs("--out", "--eval");

  add.section(only_given);
  add.text("--epsilon", s.epsilon, "N",
           "How far the probability ratio may move from 1 (default 0.2)");
  add.text("--gradients", s.gradients, "FILE",
           "Gets the last step's clipped gradients, as safetensors");
}

void refuse_other_mode(const CLI::App& app, bool samples) {
  for (const CLI::Option* flag : app.get_options()) {
    if (flag->count() == 0 || flag->get_group() != (samples ? only_given : only_sampled)) continue;
    throw usage_error(flag->get_name() + (samples
                                              ? " is only for given completions, without a reward"
                                              : " needs --reward or --reward-command"));
  }
}

/// It stops where the result will: at the model's tokens, and at the template's end of turn.
generation_options sampling_for(const grpo::settings& asked, const examples::training_start& start,
                                examples::sampling_flags sampling) {
  std::filesystem::path folder = start.adapter ? start.adapter->folder() : "";
  if (start.saved) folder = asked.training.out;
  const std::filesystem::path tokenizer = token_dataset::tokenizer_folder_of(asked.data);
  if (!sampling.ignore_eos && exists(tokenizer)) {
    const std::vector<std::int32_t> known = stop_tokens_of(start.weights, folder);
    std::vector<std::int32_t> more = stop_tokens_of(start.weights, tokenizer);
    std::erase_if(more, [&](std::int32_t id) { return std::ranges::count(known, id) > 0; });
    sampling.stop.insert(sampling.stop.begin(), more.begin(), more.end());
  }
  return sampling.options_for(start.weights, folder);
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Teaches a model to prefer those of its completions that get a higher reward.",
               "grpo");
  grpo::settings asked;
  examples::sampling_flags sampling{grpo_options{}.generation};
  describe(app, asked, sampling);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  }
  const bool samples = !asked.reward.empty() || !asked.reward_command.empty();
  refuse_other_mode(app, samples);
  if (!(asked.epsilon >= 0)) throw usage_error("--epsilon must be at least 0");
  std::signal(SIGXFSZ, SIG_IGN);  // a file that cannot grow is then an error like a full disk

  training_options& run = asked.training;
  const examples::training_start start({.model = asked.model,
                                        .adapter = asked.adapter,
                                        .quantize = asked.quantize,
                                        .default_quantize = "nf4"},
                                       run.resume ? run.out : "");
  run.inputs = {{"--data", asked.data}, {"--eval", asked.eval}};
  start.complete(run, "grpo");
  if (!samples) return train_on_given(asked, start);
  sampling.options.seed = run.batch.seed;
  return train_on_sampled(asked, start, sampling_for(asked, start, sampling));
} catch (const std::exception& error) {
  return examples::failed("grpo", error);
}
