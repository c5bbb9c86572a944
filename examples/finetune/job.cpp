#include "job.hpp"

#include <berth/io/same_file.hpp>
#include <berth/models/save.hpp>
#include <berth/train/save_folder.hpp>

#include <nlohmann/json.hpp>

#include "../open_rows.hpp"
#include "../split_flags.hpp"
#include "advice.hpp"
#include "builtin.hpp"

namespace finetune {
namespace {

using namespace berth;
namespace fs = std::filesystem;

bool is_first_rank() { return read_launcher().rank == 0; }

token_dataset open_data(const std::string& path, const settings& asked,
                        const model_weights& weights, std::int64_t vocabulary) {
  const dataset_options options{vocabulary, asked.max_length};
  token_dataset rows =
      path.empty() ? builtin::data(options) : examples::open_rows(path, weights, options);
  if (!is_first_rank()) return rows;
  std::int64_t counted = 0;
  std::size_t images = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    counted += rows[i].counted();
    images += rows[i].images.size();
  }
  std::cout << (path.empty() ? "bundled text" : path) << ": " << rows.size() << " rows, "
            << rows.tokens() << " tokens, of which " << counted << " count"
            << (images > 0 ? ", and " + std::to_string(images) + " images\n" : "\n");
  if (rows.cut_rows() > 0)
    std::cout << "--max-length " << asked.max_length << " cut " << rows.cut_tokens()
              << " tokens from " << rows.cut_rows() << " rows\n";
  if (counted == 0)
    std::cout << "warning: every label is ignored, so there is nothing to learn or measure\n";
  return rows;
}

void refuse_pairs(const token_dataset& rows) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const nlohmann::json extras = rows.extras(i);
    if (extras.contains("pair") && extras.contains("chosen")) {
      throw file_error(rows.origin(i) +
                       ": this is half of a preference pair, and finetune would learn the rejected "
                       "answers too; train on pairs with dpo");
    }
  }
}

weights_type built_in_weights(const settings& asked, const std::string& quantize) {
  return {builtin::config(), asked.seed,
          quantize == "off" ? std::nullopt : std::optional(parse_quant_format(quantize))};
}

training_options options_from(const settings& asked, bool full) {
  const bool built_in = asked.model.empty();
  training_options options{
      .batch = {.size = asked.batch, .shuffle = !asked.no_shuffle, .seed = asked.seed},
      .steps = asked.steps,
      .epochs = asked.epochs.value_or(1),
      .optimizer = {.learning_rate =
                        asked.rate.value_or(built_in ? builtin::rate : (full ? 2e-5 : 2e-4)),
                    .weight_decay = asked.weight_decay,
                    .decay_only_matrices = asked.decay_only_matrices},
      .warmup = asked.warmup,
      .decay = asked.decay,
      .clip = asked.clip,
      .micro_batches = asked.micro_batches,
      .out = asked.out,
      .save_every = asked.save_every,
      .resume = asked.resume,
      .evaluate_every = asked.eval_every,
      .keep_best = asked.keep_best,
      .only_evaluate = asked.eval_only,
      .log = asked.log,
      .trace = asked.trace,
      .inputs = {{"--data", asked.data}, {"--eval", asked.eval}, {"--config", asked.config}},
      .shard_optimizer = asked.shard_optimizer,
      .router_loss = asked.router_loss,
      .save_minutes = asked.save_minutes};
  if (built_in && !asked.steps && !asked.epochs) options.steps = builtin::steps;
  return options;
}

}  // namespace

weights_type quantized(const weights_type& weights, const settings& asked,
                       const std::string& quantize) {
  const auto& source = weights.source();
  if (!source) return built_in_weights(asked, quantize);
  return checkpoint(source->folder(), {.quantize = parse_quant_format(quantize)});
}

job::job(const settings& given, std::size_t devices)
    : asked(given),
      start({asked.model, asked.adapter, asked.quantize, loading.callback()},
            asked.resume ? asked.out : "",
            [&](const std::string& quantize) { return built_in_weights(given, quantize); }) {
  const std::string& rows = asked.eval_only && !asked.eval.empty() ? asked.eval : asked.data;
  if (rows.empty() && !asked.model.empty()) {
    throw usage_error(std::string("--model needs ") + (asked.eval_only ? "--eval" : "--data") +
                      "; examples/prepare.py makes that file from text");
  }
  if (start.adapter) model.adapter = &*start.adapter;
  if (weights.own_adapter() != nullptr && !start.saved && is_first_rank()) {
    std::cout << asked.model << " also holds an adapter, which "
              << (asked.adapter.empty() ? "is part of the model\n" : "--adapter replaces\n");
  }
  const std::int64_t vocabulary = weights.vocabulary(model.adapter);
  token_dataset data = open_data(rows, asked, weights, vocabulary);
  std::optional<token_dataset> evaluation;
  if (!asked.eval.empty() && !asked.eval_only)
    evaluation = open_data(asked.eval, asked, weights, vocabulary);
  if (!start.saved) refuse_pairs(data);  // earlier releases took them, and their saves resume
  if (!start.saved && evaluation) refuse_pairs(*evaluation);
  choose_what_to_train();
  options = options_from(asked, model.full);
  start.complete(options, "finetune");
  options.names.data = "--data or --max-length";
  options.names.max_length = "--max-length";
  options.memory_limits = examples::parse_limits(asked.max_memory, devices);
  options.split = examples::parse_split(asked.split, devices, weights.config().blocks);
  training.emplace(weights, model, std::move(data), options, std::move(evaluation));
}

job::~job() = default;

int merge(const settings& asked) {
  const examples::training_start start({asked.model, asked.adapter, asked.quantize}, {});
  if (!start.adapter) throw usage_error("--merge needs --adapter");
  const peft_adapter& adapter = *start.adapter;
  const auto& base = start.weights.source();
  if (asked.merge.empty() || same_file(asked.merge, asked.model) ||
      (base && same_file(asked.merge, base->folder())) || same_file(asked.merge, adapter.folder()))
    throw usage_error("--merge needs a folder other than those of --model and --adapter");
  if (!is_first_rank()) return 0;
  dtype stored{};
  save_folder(asked.merge, {.name = "--merge", .output = &std::cout})
      .save([&](const fs::path& folder) {
        stored = merge_adapter(folder, start.weights, adapter, asked.type);
      });
  std::cout << "wrote the merged model to " << asked.merge << ", in " << to_string(stored) << '\n';
  return 0;
}

std::string job::with_advice(const std::string& error, dtype type, device_kind kind,
                             const std::vector<plan_device>& limited,
                             const std::vector<plan_device>& unlimited) {
  const scenario now{.weights = weights,
                     .model = model,
                     .type = type,
                     .kind = kind,
                     .devices = limited,
                     .choice = options.split,
                     .micro_batches = training->micro_batches()};
  return error + "; " + advice(*this, now, unlimited);
}

lora_options job::new_adapter() const {
  lora_options lora{.rank = asked.lora_rank.value_or(16)};
  lora.alpha = asked.lora_alpha.value_or(2 * lora.rank);
  if (!asked.lora_targets.empty()) {
    const bool all = asked.lora_targets == std::vector<std::string>{"all-linear"};
    lora.targets = all ? weights.lora_targets() : asked.lora_targets;
    // As in peft, the usual seven reach into a tower. In their usual order they would be the
    // default.
    if (weights.config().images) std::ranges::sort(lora.targets);
  }
  lora.modules_to_save = asked.modules_to_save;
  lora.ensure_weight_tying = !asked.modules_to_save.empty() && !asked.untie;
  return lora;
}

void job::choose_what_to_train() {
  const bool lora_flags = asked.lora_rank || asked.lora_alpha || asked.lora_dropout ||
                          !asked.lora_targets.empty() || !asked.modules_to_save.empty();
  model.recompute = asked.recompute || asked.eval_only;  // it then only lowers the plan
  model.seed = asked.seed;
  if (asked.eval_only && model.adapter == nullptr) return;
  // The built-in model starts from random weights, so by default all of them learn.
  model.full = asked.full || (asked.model.empty() && !lora_flags && asked.adapter.empty() &&
                              start.quantize == "off");
  if (model.full && model.adapter != nullptr)
    throw usage_error("--full cannot train a model that holds an adapter; --merge it first");
  if (model.full) return;

  lora_options lora = new_adapter();
  const auto& saved = start.saved;
  if (saved ? saved->lora.has_value() : model.adapter != nullptr) {
    const lora_options given = lora;
    lora = start.with_adapter(given).lora.value_or(given);
    if ((asked.lora_rank && given.rank != lora.rank) ||
        (asked.lora_alpha && given.alpha != lora.alpha) ||
        (!asked.lora_targets.empty() &&
         !std::ranges::is_permutation(given.targets, lora.targets))) {
      throw usage_error(
          "--lora-rank, --lora-alpha or --lora-targets contradicts the adapter in " +
          (saved ? asked.out : (asked.adapter.empty() ? asked.model : asked.adapter)) +
          ", whose rank is " + std::to_string(lora.rank) + "; leave them out");
    }
    if (!asked.modules_to_save.empty()) {
      // An adapter that has whole modules already has settled whether they are tied.
      if (lora.modules_to_save.empty() || asked.ensure_weight_tying || asked.untie)
        lora.ensure_weight_tying = given.ensure_weight_tying;
      lora.modules_to_save = given.modules_to_save;
    }
  }
  lora.dropout = asked.lora_dropout.value_or(lora.dropout);
  model.lora = lora;
}

}  // namespace finetune
