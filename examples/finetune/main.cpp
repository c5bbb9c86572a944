// Fine-tunes a Hugging Face checkpoint on one or more devices and ranks. docs/finetune.md is the
// manual.
#include <CLI/CLI.hpp>
#include <csignal>

#include "../flags.hpp"
#include "config_file.hpp"
#include "settings.hpp"

namespace {

void describe(CLI::App& app, finetune::settings& s) {
  const examples::flags add(app);
  const auto list = [&](const char* flag, std::vector<std::string>& target, const char* help) {
    app.add_option(flag, target, help)
        ->delimiter(',')
        ->take_all()
        ->transform([](const std::string& name) { return CLI::detail::trim_copy(name); })
        ->type_name("LIST");
  };

  app.set_config("--config", "", "Flags by name, in TOML; the command line wins")
      ->type_name("FILE")
      ->transform(examples::with_home)
      ->each([&s](const std::string& file) { s.config = file; });
  app.config_formatter(std::make_shared<finetune::config_file>(app));

  add.section("Model and data");
  add.text("--model", s.model, "DIR", "A Hugging Face checkpoint folder, or an adapter's folder");
  add.text("--data", s.data, "FILE",
           "JSON Lines with input_ids, and optional unshifted labels (-100 is ignored) and images");
  add.text("--eval", s.eval, "FILE", "Rows of the same kind, whose loss is measured at the end");
  add.number("--eval-every", s.eval_every, 0, "...and every N steps")->needs("--eval");
  add.number("--max-length", s.max_length, 2, "Cut longer rows, and report what was cut");
  add.quantize(s.quantize,
               "Quantize a plain checkpoint while loading (default: as the adapter was trained)");

  add.section("Devices");
  add.text("--devices", s.devices, "LIST",
           "auto (default), cuda:1, cuda:0,cuda:1, cpu:0,cpu:1, ...: 1 to 8, in the model's order");
  add.compute_type(s.type);
  add.split(s.split, s.max_memory);
  add.number("--micro-batches", s.micro_batches, 1,
             "Parts of a rank's batch (default: 1 on one device, else up to 4 a device)");
  app.add_flag("--recompute", s.recompute,
               "Save memory by running each block again in the backward pass");
  app.add_flag("--shard-optimizer", s.shard_optimizer,
               "Keep only each rank's share of AdamW's state on that rank");

  add.section("What is trained");
  add.number("--lora-rank", s.lora_rank, 1, "Rank of a new adapter (default 16)");
  add.number("--lora-alpha", s.lora_alpha, 0, "Its scale times its rank (default: twice the rank)");
  add.number("--lora-dropout", s.lora_dropout, 0, "Dropout on the adapters' input (default 0)");
  list("--lora-targets", s.lora_targets,
       "Modules to adapt, such as q_proj,v_proj, or all-linear (default: all but a tower's)");
  list("--modules-to-save", s.modules_to_save,
       "Also train these whole, to teach new tokens: embed_tokens,lm_head");
  app.add_flag("--ensure-weight-tying", s.ensure_weight_tying,
               "Keep a tied model's embedding and head one weight, even if --adapter does not")
      ->needs("--modules-to-save");
  app.add_flag("--untie", s.untie, "Train a tied model's embedding and head as two copies")
      ->needs("--modules-to-save")
      ->excludes("--ensure-weight-tying");
  add.text("--adapter", s.adapter, "DIR", "Start from this PEFT adapter");
  app.add_flag("--full", s.full, "Train all weights instead of an adapter")
      ->excludes("--adapter", "--lora-rank", "--lora-alpha", "--lora-dropout", "--lora-targets",
                 "--modules-to-save", "--quantize");

  add.section("Training");
  add.number("--steps", s.steps, 0, "The run's total, which may grow on resuming");
  add.number("--epochs", s.epochs, 1, "Passes over the data, instead of --steps (default 1)")
      ->excludes("--steps");
  add.number("--batch", s.batch, 1, "Rows a step, over all ranks (default 8)");
  add.number("--lr", s.rate, 0, "AdamW's learning rate (default 2e-4, or 2e-5 with --full)");
  add.number("--warmup", s.warmup, 0,
             "Steps over which the rate rises from 0, or below 1 a share of all steps");
  add.schedule(s.decay);
  add.number("--weight-decay", s.weight_decay, 0, "AdamW's weight decay (default 0.01)");
  app.add_flag("--decay-only-matrices", s.decay_only_matrices,
               "Exempt norms and biases from weight decay, as transformers' Trainer does");
  add.number("--clip", s.clip, 0, "Largest gradient norm, or 0 for no clipping (default 1)");
  add.number("--router-loss", s.router_loss, 0,
             "Weight of the experts' auxiliary loss (default: as config.json says, usually 0)");
  app.add_flag("--no-shuffle", s.no_shuffle, "Take the rows in file order");
  add.number("--seed", s.seed, 0, "Of shuffling, new adapters and dropout (default 0)");

  add.section("Results");
  add.text("--out", s.out, "DIR",
           "Gets a PEFT adapter, or a checkpoint with --full, and the training state (default: a "
           "new folder, once the run has lasted a minute)");
  add.saving(s.save_every, s.save_minutes);
  app.add_flag("--resume", s.resume,
               "Continue from the save in --out, if there is one; overrides --adapter")
      ->needs("--out");
  app.add_flag("--keep-best", s.keep_best, "Keep the save with the lowest --eval loss in OUT/best")
      ->needs("--out", "--eval");
  add.text("--log", s.log, "FILE",
           "A JSON line a step, with its loss, norm, rate, epoch and speed");
  add.text("--trace", s.trace, "FILE", "A Chrome trace with a row for each device");

  add.section("Instead of training");
  app.add_flag("--eval-only", s.eval_only,
               "Measure the loss of --model, with any --adapter, on --eval or else --data")
      ->excludes("--out", "--trace");
  add.text("--merge", s.merge, "DIR",
           "Write --model with --adapter added in, as a plain checkpoint")
      ->needs("--model")
      ->excludes("--out", "--eval-only", "--full");

  app.footer(
      "With no flags, trains all of a small built-in model on bundled text, with its own\n"
      "--steps and --lr. For your own:\n"
      "  examples/prepare.py HuggingFaceTB/SmolLM2-135M-Instruct chat.jsonl data.jsonl\n"
      "  examples/run --model FOLDER_THAT_IT_PRINTS --data data.jsonl --out adapter\n"
      "For data parallelism, start it with torchrun --no-python, mpirun or srun.");
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Fine-tunes a language model, split over devices.", "finetune");
  finetune::settings asked;
  describe(app, asked);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  }
  std::signal(SIGXFSZ, SIG_IGN);  // a file that cannot grow is then an error like a full disk
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `| tee`, and the run has yet to save
  return app.count("--merge") > 0 ? finetune::merge(asked) : finetune::run(asked);
} catch (const std::exception& error) {
  return examples::failed("finetune", error);
}
