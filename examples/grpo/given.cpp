// Clipped GRPO steps on completions that were made elsewhere, on any number of ranks. The same
// model with its adapters switched off is the reference policy.
//
// Each line of --data has `input_ids`, `labels` (-100 over the prompt), `group` (which prompt it
// completes) and `reward`.
#include <berth/berth.hpp>
#include <berth/io/same_file.hpp>
#include <berth/train/agreement.hpp>
#include <berth/train/compute_type.hpp>
#include <berth/train/grpo_loss.hpp>
#include <berth/train/save_folder.hpp>

#include <nlohmann/json.hpp>

#include "../open_rows.hpp"
#include "settings.hpp"

namespace grpo {
namespace {

using namespace berth;

/// One completion. The pipeline takes it to the device of the head.
template <class D>
struct rollout {
  BOOST_HANA_DEFINE_STRUCT(rollout, (token_batch<D>, tokens), (tensor<float, D>, advantage),
                           (tensor<float, D>, old_log_probs),
                           (tensor<float, D>, reference_log_probs));
};

/// Each row's reward, standardised within its group.
std::vector<float> advantages_of(const token_dataset& data) {
  std::map<nlohmann::json, std::vector<std::size_t>> groups;
  for (std::size_t i = 0; i < data.size(); ++i) {
    const nlohmann::json extras = data.extras(i);
    if (!extras.contains("group")) throw file_error(data.origin(i) + ": the row has no group");
    groups[extras["group"]].push_back(i);
  }
  std::vector<float> advantages(data.size());
  for (const auto& [group, rows] : groups) {
    std::vector<double> rewards;
    for (const std::size_t row : rows) rewards.push_back(data.number(row, "reward"));
    const std::vector<float> own = group_advantages(rewards);
    for (std::size_t i = 0; i < rows.size(); ++i) advantages[rows[i]] = own[i];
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
  for (const fs::path& folder : {fs::path(asked.adapter), asked.training.out}) {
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
void train(const settings& asked, const weights_type& weights) {
  const std::int64_t steps = asked.training.steps.value_or(4);
  const grpo_loss_options clipping{asked.epsilon, asked.beta.value_or(0.04F)};
  const communicator<D> ranks;
  std::optional<peft_adapter> start;
  if (!asked.adapter.empty()) start.emplace(asked.adapter);
  const decoder_options trained = weights.resolve(
      {.lora = start ? start->options() : lora_options{}, .adapter = start ? &*start : nullptr});
  const token_dataset data =
      examples::open_rows(asked.data, weights, {.vocabulary = weights.vocabulary(trained.adapter)});
  const std::vector<float> advantages = advantages_of(data);
  if (clipping.beta != 0 && trained.lora && !trained.lora->modules_to_save.empty()) {
    throw usage_error(
        "the adapter's modules_to_save replace weights of the reference policy; give --beta 0");
  }
  prepare_gradients_file(asked, *weights.source());
  // A training state there belongs to the adapter as it is now, so both are set aside.
  const bool in_place = same_file(asked.adapter, asked.training.out) &&
                        !exists(asked.training.out / training_state_file);
  std::optional<save_folder> out;
  if (ranks.rank() == 0 && !asked.training.out.empty())
    out.emplace(asked.training.out, save_folder_options{in_place, "--out", &std::cout});
  const nlohmann::json job{data.fingerprint(),
                           advantages,
                           weights.source()->sample_fingerprint(),
                           steps,
                           asked.training.optimizer.learning_rate,
                           clipping.epsilon,
                           clipping.beta};
  if (!same_on_all_ranks<D>(job.dump()))
    throw usage_error("the ranks differ in their data, model or flags");
  const decoder<any_family, T, D> model(weights, trained);

  // Every step takes all rows, each as a micro-batch of its own.
  const auto count = static_cast<std::int64_t>(data.size());
  const batch_rows all = epoch_batches(data, {.size = count, .shuffle = false}).after(0);
  const auto own_rows = static_cast<std::size_t>((count - 1) / ranks.size() + 1);
  std::vector<rollout<D>> rollouts;
  for (const batch_rows& own : all.share(own_rows, ranks.rank(), ranks.size()))
    rollouts.push_back(
        {pack_rows<D>(own.rows), full<float, D>({}, advantages[own.indices[0]]), {}, {}});
  const auto all_tokens = full<std::int64_t, D>({}, all.counted());

  const auto log_probs = [](const auto& hidden, const auto& head, const auto& batch) {
    return token_log_probs(hidden, head, batch.tokens.targets,
                           {.counted_rows = batch.tokens.counted});
  };
  const auto scorer = model.template make_pipeline<rollout<D>>(log_probs);
  const auto old_policy = scorer.forward(rollouts);
  const auto reference = [&] {
    const without_adapters off;
    return clipping.beta == 0 ? old_policy : scorer.forward(rollouts);
  }();
  for (std::size_t i = 0; i < rollouts.size(); ++i) {
    rollouts[i].tokens.n_items = all_tokens;
    rollouts[i].old_log_probs = old_policy[i];
    rollouts[i].reference_log_probs = reference[i];
  }

  const auto policy = model.template make_pipeline<rollout<D>>(
      averaged([&](const auto& hidden, const auto& head, const auto& batch) {
        const auto token_loss = grpo_loss(log_probs(hidden, head, batch), batch.old_log_probs,
                                          batch.reference_log_probs, batch.advantage, clipping);
        return sum(where(batch.tokens.targets != ignored_label, token_loss, 0));
      }));

  // f16 needs the loss scale. A power of two changes no digit in the other types, and with it
  // ranks whose cards differ still sum gradients of one scale.
  training_step<D> take_step(model.parameters(),
                             {.optimizer = asked.training.optimizer, .scale_loss = true});
  for (int step = 1; step <= steps;) {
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

void train_on_given(const settings& asked, const weights_type& weights) {
  const std::string device =
      asked.devices == "auto" ? to_string(parse_devices("auto")[0]) : asked.devices;
  with_type_and_devices<1>(asked.type, device,
                           [&]<class T, class D>(T, D) { train<T, D>(asked, weights); });
}

}  // namespace grpo
