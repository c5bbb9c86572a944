#include "job.hpp"

#include <berth/io/same_file.hpp>
#include <berth/models/save.hpp>
#include <berth/train/save_folder.hpp>

#include <nlohmann/json.hpp>

#include "../flag_names.hpp"
#include "../open_rows.hpp"
#include "../quantize_flag.hpp"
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
      .base_model = asked.model,
      .settings = {{"--quantize", asked.quantize.empty() ? "off" : asked.quantize}},
      .inputs = {{"--model", asked.model},
                 {"--data", asked.data},
                 {"--eval", asked.eval},
                 {"--config", asked.config}},
      .names = examples::flag_names(),
      .shard_optimizer = asked.shard_optimizer,
      .router_loss = asked.router_loss};
  if (built_in && !asked.steps && !asked.epochs) options.steps = builtin::steps;
  for (const char* file :
       {"adapter_config.json", "adapter_model.safetensors", training_state_file}) {
    if (!asked.adapter.empty())
      options.inputs.emplace_back("--adapter", fs::path(asked.adapter) / file);
  }
  return options;
}

}  // namespace

weights_type open_weights(const settings& asked, const std::string& quantize,
                          const std::function<void(std::size_t, std::size_t)>& progress) {
  std::optional<quant_format> format;
  if (!quantize.empty()) format = parse_quant_format(quantize);
  if (asked.model.empty()) return {builtin::config(), asked.seed, format};
  return checkpoint(asked.model,
                    {.quantize = format, .progress = is_first_rank() ? progress : nullptr});
}

job::job(const settings& given, std::size_t devices)
    : asked(given), weights(open_weights(asked, asked.quantize, loading.callback())) {
  const std::string& rows = asked.eval_only && !asked.eval.empty() ? asked.eval : asked.data;
  if (rows.empty() && !asked.model.empty()) {
    throw usage_error(std::string("--model needs ") + (asked.eval_only ? "--eval" : "--data") +
                      "; examples/prepare.py makes that file from text");
  }
  examples::report_quantization(asked.quantize, weights, std::cout);
  if (asked.resume) saved = saved_model_options(asked.out);
  open_adapter();
  const std::int64_t vocabulary = weights.vocabulary(model.adapter);
  token_dataset data = open_data(rows, asked, weights, vocabulary);
  std::optional<token_dataset> evaluation;
  if (!asked.eval.empty() && !asked.eval_only)
    evaluation = open_data(asked.eval, asked, weights, vocabulary);
  choose_what_to_train();
  options = options_from(asked, model.full);
  options.memory_limits = examples::parse_limits(asked.max_memory, devices);
  options.split = examples::parse_split(asked.split, devices, weights.config().blocks);
  training.emplace(weights, model, std::move(data), options, std::move(evaluation));
}

job::~job() = default;

int merge(const settings& asked) {
  const weights_type weights = open_weights(asked, asked.quantize);
  std::optional<peft_adapter> given;
  const peft_adapter* adapter =
      asked.adapter.empty() ? weights.own_adapter() : &given.emplace(asked.adapter);
  if (adapter == nullptr) throw usage_error("--merge needs --adapter");
  if (asked.merge.empty() || same_file(asked.merge, asked.model) ||
      same_file(asked.merge, asked.adapter))
    throw usage_error("--merge needs a folder other than those of --model and --adapter");
  if (!is_first_rank()) return 0;
  save_folder(asked.merge, {.name = "--merge", .output = &std::cout})
      .save([&](const fs::path& folder) { merge_adapter(folder, weights, *adapter, asked.type); });
  std::cout << "wrote the merged model to " << asked.merge << '\n';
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
  lora.ensure_weight_tying = asked.ensure_weight_tying;
  return lora;
}

void job::open_adapter() {
  if (saved && saved->lora && exists(fs::path(asked.out) / "adapter_model.safetensors")) {
    // The training state has all that learns, but not an embedding that is only resized.
    if (!adapter.emplace(asked.out).saved_weights().empty()) model.adapter = &*adapter;
  } else if (!saved && !asked.adapter.empty()) {
    model.adapter = &adapter.emplace(asked.adapter);
  }
  const peft_adapter* own = weights.own_adapter();
  if (own != nullptr && !saved && is_first_rank()) {
    std::cout << asked.model << " also holds an adapter, which "
              << (model.adapter != nullptr ? "--adapter replaces\n" : "is part of the model\n");
  }
  if (model.adapter == nullptr) model.adapter = own;
  if (model.adapter == nullptr || !is_first_rank()) return;
  for (const std::string& key : model.adapter->unknown_keys())
    std::cout << "warning: peft does not know the adapter's setting " << nlohmann::json(key)
              << ", so it is ignored\n";
}

void job::choose_what_to_train() {
  const bool lora_flags = asked.lora_rank || asked.lora_alpha || asked.lora_dropout ||
                          !asked.lora_targets.empty() || !asked.modules_to_save.empty();
  model.recompute = asked.recompute || asked.eval_only;  // it then only lowers the plan
  model.seed = asked.seed;
  if (asked.eval_only && model.adapter == nullptr) return;
  // The built-in model starts from random weights, so by default all of them learn.
  model.full = asked.full || (asked.model.empty() && !lora_flags && asked.adapter.empty() &&
                              asked.quantize.empty());
  if (model.full && model.adapter != nullptr)
    throw usage_error("--full cannot train a model that holds an adapter; --merge it first");
  if (model.full) return;

  lora_options lora = new_adapter();
  if (saved ? saved->lora.has_value() : model.adapter != nullptr) {
    const lora_options given = lora;
    lora = saved ? *saved->lora : *weights.resolve(model).lora;
    if ((asked.lora_rank && given.rank != lora.rank) ||
        (asked.lora_alpha && given.alpha != lora.alpha) ||
        (!asked.lora_targets.empty() &&
         !std::ranges::is_permutation(given.targets, lora.targets))) {
      throw usage_error("--lora-rank, --lora-alpha or --lora-targets contradicts the adapter in " +
                        (saved ? asked.out : (adapter ? asked.adapter : asked.model)) +
                        ", whose rank is " + std::to_string(lora.rank) + "; leave them out");
    }
    if (!asked.modules_to_save.empty()) {
      lora.modules_to_save = given.modules_to_save;
      lora.ensure_weight_tying = given.ensure_weight_tying;
    }
  }
  lora.dropout = asked.lora_dropout.value_or(lora.dropout);
  model.lora = lora;
}

}  // namespace finetune
