// Direct preference optimization of a LoRA adapter, split over devices and on any number of ranks.
// The reference policy is the same model with its adapters switched off. docs/training.md explains.
#include <berth/berth.hpp>
#include <berth/models/families.hpp>
#include <berth/train/compute_type.hpp>
#include <berth/train/training_job.hpp>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

using namespace berth;

template <class D>
struct pairs {
  BOOST_HANA_DEFINE_STRUCT(pairs, (token_batch<D>, tokens), (tensor<float, D>, reference));
};

/// [pairs, 1]: the log-probability of each chosen answer, less that of the rejected one.
const auto margins = []<class D>(const auto& hidden, const auto& head, const pairs<D>& batch) {
  const token_batch<D>& tokens = batch.tokens;
  const auto each = token_log_probs(hidden, head, tokens.targets, {.counted_rows = tokens.counted});
  const auto row = cumsum(tokens.positions == 0) - 1;
  const auto sums = index_add(zeros<float, D>({tokens.lengths.size()}), 0, row, each);
  const auto answers = split(reshape(sums, {-1, 2}), 1, 2);
  return answers[0] - answers[1];
};

int main(int argc, char** argv) try {
  std::string folder, data, adapter, devices = "auto";
  std::optional<dtype> type;
  float beta = 0.1F;
  training_options options{.batch = {.rows_an_example = 2}, .mean = mean_over::examples};
  options.optimizer = {.learning_rate = 1e-5, .weight_decay = 0};
  const std::map<std::string, dtype> types{
      {"f32", dtype::f32}, {"bf16", dtype::bf16}, {"f16", dtype::f16}};
  CLI::App app("Trains an adapter to prefer each chosen row to the rejected one after it.");
  app.add_option("--model", folder, "A Hugging Face checkpoint folder")->required();
  app.add_option("--data", data, "Pairs, as prepare.py writes them")->required();
  app.add_option("--adapter", adapter, "Start from this PEFT adapter");
  app.add_option("--devices", devices, "One or two, such as cuda:0,cuda:1");
  app.add_option_function<std::string>("--dtype", [&](auto& name) { type = types.at(name); })
      ->check(CLI::IsMember(types));
  app.add_option("--beta", beta, "Higher keeps the model closer to the reference (0.1)");
  app.add_option("--lr", options.optimizer.learning_rate, "AdamW's learning rate (1e-5)");
  app.add_option("--steps", options.steps, "The run's total (one epoch)");
  app.add_option("--batch", options.batch.size, "Pairs a step (8)");
  app.add_flag("!--no-shuffle", options.batch.shuffle, "Take the pairs in file order");
  app.add_option("--out", options.out, "Gets the adapter and the training state");
  app.add_flag("--resume", options.resume, "Continue from the save in --out");
  app.add_option("--log", options.log, "A JSON line a step");
  CLI11_PARSE(app, argc, argv);
  if (!(beta > 0)) throw usage_error("--beta must be above 0");
  options.settings = {{"--beta", nlohmann::json(beta).dump()}};
  options.inputs = {{"--data", data}};

  const decoder_weights<any_family> weights = checkpoint(folder);
  const auto start = adapter.empty() ? std::nullopt : std::optional(peft_adapter(adapter));
  const decoder_options trained{.lora = start ? start->options() : lora_options{},
                                .adapter = start ? &*start : nullptr};
  token_dataset rows(data, {.vocabulary = weights.vocabulary(trained.adapter)});
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (rows.extras(i)["chosen"] != (i % 2 == 0) || !rows[i].document_starts.empty() ||
        rows.name(i, "pair") != rows.name(i - i % 2, "pair"))
      throw file_error(rows.origin(i) + ": a pair is one chosen sequence, then its rejected one");
  }
  training_job job(weights, trained, std::move(rows), options);

  const auto loss = [beta](const auto& hidden, const auto& head, const auto& batch) {
    const auto gain = beta * (margins(hidden, head, batch) - batch.reference);
    return sum(logsumexp(pad(-gain, 1, 1, 0), 1));  // -log(sigmoid(gain)), without overflow
  };
  return with_type_and_devices<2>(
      type, devices, [&]<class T, class D, class... More>(T, D, More...) {
        const decoder<any_family, T, D, More...> model(weights, job.plan<D, More...>(dtype_of<T>));
        const auto scorer = model.template make_pipeline<pairs<D>>(margins);
        return job.run<pairs<D>>(model, loss, [&](auto& batches, const auto& /*rows*/) {
          const without_adapters off;
          const auto reference = scorer.forward(batches);
          for (std::size_t i = 0; i < batches.size(); ++i) batches[i].reference = reference[i];
        });
      });
} catch (const std::exception& error) {
  std::cerr << "dpo: " << error.what() << '\n';
  abandon_ranks();
  return 1;
}
