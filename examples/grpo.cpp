// Clipped GRPO steps on given completions: a quantized model with an adapter, on any number of
// ranks. The same model with its adapters switched off is the reference policy.
//
// Each line of --data has `input_ids`, `labels` (-100 over the prompt), `group` (which prompt it
// completes) and `reward`. Generating completions is not berth's job.
#include <berth/berth.hpp>
#include <berth/io/same_file.hpp>
#include <berth/models/families.hpp>
#include <berth/train/agreement.hpp>
#include <berth/train/batches.hpp>
#include <berth/train/compute_type.hpp>
#include <berth/train/save_folder.hpp>
#include <berth/train/step.hpp>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include <iostream>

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
std::vector<float> advantages_of(const token_dataset& data) {
  std::vector<std::pair<nlohmann::json, double>> rows;
  std::map<nlohmann::json, std::vector<double>> groups;
  for (std::size_t i = 0; i < data.size(); ++i) {
    const nlohmann::json extras = data.extras(i);
    if (!extras.contains("group")) throw file_error(data.origin(i) + ": the row has no group");
    rows.emplace_back(extras["group"], data.number(i, "reward"));
    groups[rows.back().first].push_back(rows.back().second);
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
void prepare_gradients_file(const settings& asked, const checkpoint& model) {
  namespace fs = std::filesystem;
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
    if (same_file(asked.gradients, file))
      throw usage_error("--gradients would overwrite " + file.string() + "; choose another name");
  }
}

template <class T, class D>
void train(const settings& asked) {
  const communicator<D> ranks;
  const decoder_weights<any_family> weights =
      checkpoint(asked.model, {.quantize = quant_format::nf4});
  const token_dataset data(asked.data, {.vocabulary = weights.config().vocabulary});
  const std::vector<float> advantages = advantages_of(data);
  std::optional<peft_adapter> start;
  if (!asked.adapter.empty()) start.emplace(asked.adapter);
  const decoder_options trained = weights.resolve(
      {.lora = start ? start->options() : lora_options{}, .adapter = start ? &*start : nullptr});
  prepare_gradients_file(asked, *weights.source());
  std::optional<save_folder> out;
  if (ranks.rank() == 0 && !asked.out.empty())
    out.emplace(asked.out,
                save_folder_options{same_file(asked.adapter, asked.out), "--out", &std::cout});
  const nlohmann::json job{data.fingerprint(), advantages, weights.source()->sample_fingerprint(),
                           asked.steps,        asked.rate, asked.epsilon,
                           asked.beta};
  if (!same_on_all_ranks<D>(job.dump()))
    throw usage_error("the ranks differ in their data, model or flags");
  const decoder<any_family, T, D> model(weights, trained);

  // Every step takes all rows, each as a micro-batch of its own.
  const auto count = static_cast<std::int64_t>(data.size());
  const batch_rows all = epoch_batches(data, {.size = count, .shuffle = false}).after(0);
  const auto own_rows = static_cast<std::size_t>((count - 1) / ranks.size() + 1);
  std::vector<rollout<D>> rollouts;
  for (const batch_rows& own : all.share(own_rows, ranks.rank(), ranks.size()))
    rollouts.push_back({pack_rows<D>(own.rows), advantages[own.indices[0]], {}, {}});
  const auto all_tokens = full<std::int64_t, D>({}, all.counted());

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

  const auto policy = model.template make_pipeline<rollout<D>>(
      averaged([&](const auto& hidden, const auto& head, const auto& batch) {
        const auto current = log_probs(hidden, head, batch);
        const auto ratio = exp(current - batch.old_log_probs);
        const auto gain =
            minimum(ratio * batch.advantage,
                    clamp(ratio, 1 - asked.epsilon, 1 + asked.epsilon) * batch.advantage);
        const auto gap = batch.reference_log_probs - current;
        const auto token_loss = asked.beta * (exp(gap) - gap - 1) - gain;
        return sum(where(batch.tokens.targets != ignored_label, token_loss, 0));
      }));

  // f16 needs the loss scale. A power of two changes no digit in the other types, and with it
  // ranks whose cards differ still sum gradients of one scale.
  training_step<D> take_step(
      model.parameters(),
      {.optimizer = {.learning_rate = asked.rate, .weight_decay = 0}, .scale_loss = true});
  for (int step = 1; step <= asked.steps;) {
    const step_result result = take_step(policy, rollouts);
    if (result.overflowed && take_step.loss_scale() >= 1) continue;  // again, with the lower scale
    if (!result.finite)
      throw std::runtime_error("the loss or gradient at step " + std::to_string(step) +
                               " is not finite; try a lower --lr");
    if (ranks.rank() == 0)
      std::cout << "step " << step << ": loss " << result.loss << ", gradient norm "
                << result.gradient_norm << '\n';
    ++step;
  }

  if (!take_step.weights_are_finite())
    throw std::runtime_error("the weights are not finite, and were not saved; try a lower --lr");
  if (out) {
    out->save([&](const std::filesystem::path& folder) {
      save_adapter(folder, model.parameters(), weights, trained, asked.model);
    });
  }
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
    else if (default_type<D>() == dtype::f16)
      train<f16, D>(asked);
    else
      train<bf16, D>(asked);
  });
} catch (const std::exception& error) {
  std::cerr << "grpo: " << error.what() << '\n';
  abandon_ranks();
  return 1;
}
