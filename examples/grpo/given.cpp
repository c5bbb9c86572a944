// Clipped GRPO steps on completions that were made elsewhere, on any number of ranks. The model
// as the run finds it stands for the policy that has sampled them, and is the reference policy.
//
// Each line of --data has `input_ids`, `labels` (-100 over the prompt), `group` (which prompt it
// completes) and `reward`.
#include <berth/berth.hpp>
#include <berth/io/same_file.hpp>
#include <berth/train/compute_type.hpp>
#include <berth/train/grpo_loss.hpp>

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
                           (tensor<float, D>, start_log_probs));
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
    for (const std::size_t row : rows) {
      const bool unjudged = data.extras(row).contains("reward") && !data.has(row, "reward");
      rewards.push_back(unjudged ? no_reward : data.number(row, "reward"));
    }
    const std::vector<float> own = group_advantages(rewards);
    for (std::size_t i = 0; i < rows.size(); ++i) advantages[rows[i]] = own[i];
  }
  return advantages;
}

/// Finds now what would otherwise fail, or do harm, after the last step.
void prepare_gradients_file(const settings& asked, const examples::training_start& start) {
  namespace fs = std::filesystem;
  if (asked.gradients.empty()) return;
  const checkpoint& model = start.weights.source().value();
  fs::create_directories(weakly_canonical(fs::absolute(asked.gradients)).parent_path());
  std::vector<fs::path> taken = model.files();
  taken.insert(taken.end(), {asked.data, asked.training.log, model.folder() / "config.json",
                             model.folder() / "model.safetensors.index.json"});
  for (const fs::path& folder :
       {start.adapter ? start.adapter->folder() : "", asked.training.out}) {
    if (!folder.empty())
      taken.insert(taken.end(),
                   {folder / "adapter_config.json", folder / "adapter_model.safetensors",
                    folder / training_state_file});
  }
  for (const fs::path& file : taken) {
    if (same_file(asked.gradients, file))
      throw usage_error("--gradients would overwrite " + file.string() + "; choose another name");
  }
}

void save_gradients(const parameter_list& parameters, const std::string& file) {
  safetensors_writer writer;
  for (const parameter& each : parameters)
    writer.add(each.name(), each.shape(), [&each] {
      return reshape(from_vector<float, cpu<0>>(each.gradient()), each.shape());
    });
  writer.save(file);
}

/// Every step takes all rows, each as a micro-batch of its own. `parameters` must be the model's
/// by the first step.
training_options options_from(const settings& asked, const grpo_loss_options& loss,
                              std::size_t rows, const parameter_list& parameters) {
  training_options options = asked.training;
  options.steps = options.steps.value_or(4);
  options.batch = {.size = static_cast<std::int64_t>(rows), .shuffle = false};
  options.micro_batches = options.batch.size;
  options.settings["--beta"] = nlohmann::json(loss.beta).dump();
  options.settings["--epsilon"] = nlohmann::json(loss.epsilon).dump();
  options.names.batch = "a number of completions of";
  options.keep_reference = options.retry_overflow = true;
  options.on_step = [&, last = options.steps](std::int64_t step, const step_result& result) {
    std::cout << "step " << step << ": loss " << result.loss << ", gradient norm "
              << result.gradient_norm << '\n'
              << std::flush;
    if (step == last && !asked.gradients.empty()) save_gradients(parameters, asked.gradients);
  };
  return options;
}

template <class T, class D>
int train(training_job& job, const decoder<any_family, T, D>& model,
          const std::vector<float>& advantages, const grpo_loss_options& clipping) {
  const auto log_probs = [](const auto& hidden, const auto& head, const auto& batch) {
    return token_log_probs(hidden, head, batch.tokens.targets,
                           {.counted_rows = batch.tokens.counted});
  };
  const auto scorer = model.template make_pipeline<rollout<D>>(log_probs);
  std::vector<tensor<float, D>> start_log_probs;  // a rank has the same rows in every step
  const auto prepare = [&](std::vector<rollout<D>>& batches, const std::vector<batch_rows>& rows) {
    if (start_log_probs.empty()) {
      std::vector<rollout<D>> plain = batches;
      for (rollout<D>& each : plain) each.tokens.dropout_keys = {};
      job.with_reference([&] { start_log_probs = scorer.forward(plain); });
    }
    for (std::size_t i = 0; i < batches.size(); ++i) {
      batches[i].advantage = full<float, D>({}, advantages[rows[i].indices[0]]);
      batches[i].start_log_probs = start_log_probs[i];
    }
  };
  const auto loss = [&](const auto& hidden, const auto& head, const auto& batch) {
    const auto token_loss = grpo_loss(log_probs(hidden, head, batch), batch.start_log_probs,
                                      batch.start_log_probs, batch.advantage, clipping);
    return sum(where(batch.tokens.targets != ignored_label, token_loss, 0));
  };
  return job.run<rollout<D>>(model, loss, prepare);
}

}  // namespace

int train_on_given(const settings& asked, const examples::training_start& start) {
  const grpo_loss_options clipping{asked.epsilon, asked.beta.value_or(0.04F)};
  const decoder_options trained = start.with_adapter({});
  token_dataset data = examples::open_rows(
      asked.data, start.weights, {.vocabulary = start.weights.vocabulary(trained.adapter)});
  const std::vector<float> advantages = advantages_of(data);
  prepare_gradients_file(asked, start);
  parameter_list parameters;
  const training_options options = options_from(asked, clipping, data.size(), parameters);
  training_job job(start.weights, trained, std::move(data), options);
  const std::string device =
      asked.devices == "auto" ? to_string(parse_devices("auto")[0]) : asked.devices;
  return with_type_and_devices<1>(asked.type, device, [&]<class T, class D>(T, D) {
    const decoder<any_family, T, D> model(start.weights, job.plan<D>(dtype_of<T>));
    parameters = model.parameters();
    return train(job, model, advantages, clipping);
  });
}

}  // namespace grpo
