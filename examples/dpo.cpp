// Direct preference optimization of a LoRA adapter, split over devices and on any number of ranks.
// The reference policy is the model as the run finds it. docs/training.md explains.
#include <berth/berth.hpp>
#include <berth/train/compute_type.hpp>

#include "flags.hpp"
#include "training_start.hpp"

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

token_dataset read_pairs(const std::string& path, std::int64_t vocabulary) {
  token_dataset rows(path, {.vocabulary = vocabulary});
  for (std::size_t i = 0; i < rows.size(); ++i) {
    nlohmann::json extras = rows.extras(i);
    if (!extras["images"].empty())
      throw file_error(rows.origin(i) + ": the pair has images, but dpo takes only text");
    if (extras["chosen"] != (i % 2 == 0) || !rows[i].document_starts.empty() ||
        rows.name(i, "pair") != rows.name(i - i % 2, "pair"))
      throw file_error(rows.origin(i) + ": a pair is one chosen sequence, then its rejected one");
  }
  return rows;
}

int main(int argc, char** argv) try {
  model_request request;
  std::string data, devices = "auto";
  std::optional<dtype> type;
  float beta = 0.1F;
  training_options options{.batch = {.rows_an_example = 2}, .mean = mean_over::examples};
  options.optimizer = {.learning_rate = 1e-5, .weight_decay = 0};
  options.keep_reference = true;
  options.dropout = false;  // as in TRL: it would tell the policy from an equal reference
  CLI::App app("Trains an adapter to prefer each chosen row to the rejected one after it.", "dpo");
  const examples::flags add(app);
  add.section("Options");
  add.text("--model", request.model, "DIR", "A Hugging Face checkpoint folder, or an adapter's")
      ->required();
  add.text("--data", data, "FILE", "Pairs, as prepare.py writes them")->required();
  add.text("--adapter", request.adapter, "DIR", "Start from this PEFT adapter");
  add.quantize(request.quantize, "Quantize while loading (as the adapter was trained)");
  add.text("--devices", devices, "LIST", "One or two, such as cuda:0,cuda:1");
  add.compute_type(type);
  add.text("--beta", beta, "N", "Higher keeps the model closer to the reference (0.1)");
  add.text("--lr", options.optimizer.learning_rate, "N", "AdamW's learning rate (1e-5)");
  add.text("--steps", options.steps, "N", "The run's total (one epoch)");
  add.text("--batch", options.batch.size, "N", "Pairs a step (8)");
  app.add_flag("!--no-shuffle", options.batch.shuffle, "Take the pairs in file order");
  add.text("--out", options.out, "DIR", "Gets the adapter and the training state");
  add.saving(options.save_every, options.save_minutes);
  app.add_flag("--resume", options.resume, "Continue from the save in --out")->needs("--out");
  add.text("--log", options.log, "FILE", "A JSON line a step");
  CLI11_PARSE(app, argc, argv);
  if (!(beta > 0)) throw usage_error("--beta must be above 0");
  options.settings = {{"--beta", nlohmann::json(beta).dump()}};
  options.inputs = {{"--data", data}};

  const examples::training_start start(request, options.resume ? options.out : "");
  start.complete(options, "dpo");
  const auto& weights = start.weights;
  const decoder_options trained = start.with_adapter({});
  token_dataset rows = read_pairs(data, weights.vocabulary(trained.adapter));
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
          job.with_reference([&] {
            const auto reference = scorer.forward(batches);
            for (std::size_t i = 0; i < batches.size(); ++i) batches[i].reference = reference[i];
          });
        });
      });
} catch (const std::exception& error) {
  return examples::failed("dpo", error);
}
