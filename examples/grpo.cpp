// Clipped GRPO steps on given completions: a quantized model with an adapter, on any number of
// ranks. The same model with its adapters switched off is the reference policy.
//
// Each line of --data has `input_ids`, `labels` (-100 over the prompt), `group` (which prompt it
// completes) and `reward`. Generating completions is not berth's job.
#include <berth/berth.hpp>
#include <berth/parallel/communicator.hpp>
#include <berth/parallel/gradient_reducer.hpp>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include <fstream>
#include <iostream>
#include <sstream>

#include "default_type.hpp"
#include "same_file.hpp"

using namespace berth;

namespace {

struct settings {
  std::string model, data, adapter, out, gradients, devices = "auto";
  int steps = 4;
  double rate = 1e-5;
  float epsilon = 0.2F, beta = 0.04F;
};

/// One completion. The pipeline takes it to the device of the head.
template <class D>
struct rollout {
  BOOST_HANA_DEFINE_STRUCT(rollout, (token_batch<D>, tokens), (float, advantage),
                           (tensor<float, D>, old_log_probs),
                           (tensor<float, D>, reference_log_probs));
};

/// Each row's reward, standardised within its group.
std::vector<float> read_advantages(const std::string& path) {
  std::vector<std::pair<nlohmann::json, double>> rows;
  std::map<nlohmann::json, std::vector<double>> groups;
  std::ifstream file(path);
  std::string text(std::istreambuf_iterator<char>(file), {});
  std::ranges::replace(text, '\r', '\n');
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.find('{') == std::string::npos) continue;
    const auto row = nlohmann::json::parse(line);
    if (!row.contains("group") || !row.contains("reward") || !row["reward"].is_number()) {
      throw file_error(path + ": row " + std::to_string(rows.size() + 1) +
                       " needs a group and a numeric reward");
    }
    groups[row["group"]].push_back(rows.emplace_back(row["group"], row["reward"]).second);
  }
  std::vector<float> advantages;
  for (const auto& [group, reward] : rows) {
    const std::vector<double>& rewards = groups[group];
    const auto count = static_cast<double>(rewards.size());
    const double average = std::accumulate(rewards.begin(), rewards.end(), 0.0) / count;
    double squares = 0;
    for (const double other : rewards) squares += (other - average) * (other - average);
    advantages.push_back(static_cast<float>(
        (reward - average) / (std::sqrt(squares / std::max(count - 1, 1.0)) + 1e-4)));
  }
  return advantages;
}

/// Finds now what would otherwise fail, or do harm, after the last step.
void prepare_outputs(const settings& asked, const checkpoint& model) {
  namespace fs = std::filesystem;
  if (!asked.out.empty()) fs::create_directories(asked.out);
  if (asked.gradients.empty()) return;
  fs::create_directories(weakly_canonical(fs::absolute(asked.gradients)).parent_path());
  std::vector<fs::path> taken = model.files();
  taken.insert(taken.end(), {asked.data, model.folder() / "config.json",
                             model.folder() / "model.safetensors.index.json"});
  for (const fs::path folder : {asked.adapter, asked.out}) {
    if (!folder.empty())
      taken.insert(taken.end(),
                   {folder / "adapter_config.json", folder / "adapter_model.safetensors"});
  }
  for (const fs::path& file : taken) {
    if (examples::same_file(asked.gradients, file))
      throw usage_error("--gradients would overwrite " + file.string() + "; choose another name");
  }
}

template <class T, class D>
void train(const settings& asked) {
  const communicator<D> ranks;
  const llama_weights weights = checkpoint(asked.model, {.quantize = quant_format::nf4});
  const token_dataset data(asked.data, {.vocabulary = weights.config().vocabulary});
  const std::vector<float> advantages = read_advantages(asked.data);
  std::optional<peft_adapter> start;
  if (!asked.adapter.empty()) start.emplace(asked.adapter);
  const lora_options adapters = start ? start->options() : lora_options{};
  prepare_outputs(asked, *weights.source());
  const llama<T, D> model(weights, {.lora = adapters, .adapter = start ? &*start : nullptr});

  std::vector<rollout<D>> rollouts;
  auto own_tokens = zeros<std::int64_t, D>({});
  for (auto i = static_cast<std::size_t>(ranks.rank()); i < data.size();
       i += static_cast<std::size_t>(ranks.size())) {
    rollouts.push_back({pack_rows<D>(std::vector{data[i]}), advantages.at(i), {}, {}});
    own_tokens += sum(rollouts.back().tokens.targets != ignored_label);
  }
  const auto all_tokens = maximum(ranks.all_reduce(own_tokens), 1);  // stays on the device

  const auto log_probs = [](const auto& hidden, const auto& head, const auto& batch) {
    return token_log_probs(hidden, head, batch.tokens.targets,
                           {.counted_rows = batch.tokens.counted});
  };
  const auto scorer = model.template make_pipeline<rollout<D>>(log_probs);
  const auto old_policy = scorer.forward(rollouts);
  const auto reference = [&] {
    const without_adapters off;
    return scorer.forward(rollouts);
  }();
  for (std::size_t i = 0; i < rollouts.size(); ++i) {
    rollouts[i].tokens.n_items = all_tokens;
    rollouts[i].old_log_probs = old_policy[i];
    rollouts[i].reference_log_probs = reference[i];
  }

  // f16's gradients would underflow without it. A power of two changes no digit in the other
  // types, and ranks whose cards differ still sum gradients of one scale.
  loss_scaler<D> scaler;
  const auto policy = model.template make_pipeline<rollout<D>>(
      [&](const auto& hidden, const auto& head, const auto& batch) {
        const auto current = log_probs(hidden, head, batch);
        const auto ratio = exp(current - batch.old_log_probs);
        const auto gain =
            minimum(ratio * batch.advantage,
                    clamp(ratio, 1 - asked.epsilon, 1 + asked.epsilon) * batch.advantage);
        const auto gap = batch.reference_log_probs - current;
        const auto token_loss = asked.beta * (exp(gap) - gap - 1) - gain;
        return sum(where(batch.tokens.targets != ignored_label, token_loss, 0)) /
               batch.tokens.n_items * scaler.scale;
      });

  adamw optimizer(model.parameters(), {.learning_rate = asked.rate, .weight_decay = 0});
  gradient_reducer reducer(model.parameters());
  for (int step = 1; step <= asked.steps;) {
    optimizer.zero_grad();
    const auto own_loss = policy.train(
        rollouts, {.around_final_backward = [&](const auto& pass) { reducer.overlap(pass); }});
    reducer.finish();
    const auto loss = ranks.all_reduce(own_loss) / scaler.scale;
    const auto norm = clip_grad_norm<D>(model.parameters(), 1, scaler.scale);
    scaler.update(isfinite(norm));
    // Only the scaled gradient has overflowed, so the step is tried again with the lower scale.
    if (std::isfinite(to_scalar(loss)) && !std::isfinite(to_scalar(norm)) &&
        to_scalar(scaler.scale) >= 1)
      continue;
    if (!std::isfinite(to_scalar(loss) + to_scalar(norm)))
      throw std::runtime_error("the loss or gradient at step " + std::to_string(step) +
                               " is not finite; try a lower --lr");
    optimizer.step();
    if (ranks.rank() == 0)
      std::cout << "step " << step << ": loss " << to_scalar(loss) << ", gradient norm "
                << to_scalar(norm) << '\n';
    ++step;
  }

  if (ranks.rank() == 0 && !asked.out.empty())
    save_adapter(asked.out, model.parameters(), adapters, asked.model);
  if (ranks.rank() == 0 && !asked.gradients.empty()) {
    safetensors_writer writer;
    for (const parameter& each : model.parameters())
      writer.add(each.name(), each.as<float, D>().grad());
    writer.save(asked.gradients);
  }
  ranks.barrier();
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Takes clipped GRPO steps on given completions, with the model in NF4.");
  settings asked;
  app.option_defaults()->always_capture_default();
  app.add_option("--model", asked.model, "A Hugging Face checkpoint folder")->required();
  app.add_option("--data", asked.data, "JSON Lines with input_ids, labels, group and reward")
      ->required();
  app.add_option("--adapter", asked.adapter, "Start from this PEFT adapter");
  app.add_option("--device", asked.devices, "Each rank's device, such as cpu:0 or cuda:0");
  app.add_option("--steps", asked.steps, "Steps on the same completions");
  app.add_option("--lr", asked.rate, "AdamW's learning rate");
  app.add_option("--epsilon", asked.epsilon, "How far the probability ratio may move from 1");
  app.add_option("--beta", asked.beta, "The weight of the distance from the reference policy");
  app.add_option("--out", asked.out, "Gets the PEFT adapter");
  app.add_option("--gradients", asked.gradients,
                 "Gets the last step's clipped gradients, as safetensors");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  }
  if (asked.steps < 0 || !(asked.epsilon >= 0))
    throw usage_error("--steps and --epsilon must be at least 0");
  const std::string device =
      asked.devices == "auto" ? to_string(parse_devices("auto")[0]) : asked.devices;
  with_devices<1>(device, [&]<class D>(D) {
    if constexpr (Cpu<D>)
      train<float, D>(asked);
    else if (examples::default_type<D>() == dtype::f16)
      train<f16, D>(asked);
    else
      train<bf16, D>(asked);
  });
} catch (const std::exception& error) {
  std::cerr << "grpo: " << error.what() << '\n';
  abandon_ranks();
  return 1;
}
