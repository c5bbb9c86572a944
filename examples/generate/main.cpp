// Completes prompts with a Hugging Face checkpoint, on one device or split over several.
// docs/generation.md is the manual.
#include <berth/io/open_model.hpp>
#include <berth/models/families.hpp>
#include <berth/train/compute_type.hpp>

#include <iostream>
#include <nlohmann/json.hpp>

#include "../common/model.hpp"
#include "generation_flags.hpp"

using namespace berth;

namespace {

struct settings {
  examples::model_flags model;
  std::string data;
  examples::generation_flags sampling;
  bool verbose = false;
};

void describe(examples::command_line& flags, settings& s) {
  flags.section("Model and prompts");
  s.model.add_model(flags).required();
  flags
      .text("--data", s.data, "FILE",
            "JSON Lines with input_ids and any images, as prepare.py --prompts writes them")
      .required();
  s.sampling.add_to(flags);
  s.model.add_devices(flags);
  flags.toggle("--verbose", s.verbose, "Print the plan and the speed on standard error");
  flags.footer("Standard output gets a JSON line per completion, which prepare.py --decode reads.");
}

std::vector<token_row> prompts_in(const token_dataset& rows, const decoder_config& model,
                                  const generation_options& options) {
  std::vector<token_row> prompts;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (!prompts.emplace_back(rows[i]).document_starts.empty())
      throw file_error(rows.origin(i) +
                       ": the sequence packs several documents, but a prompt is one");
    const std::string problem = problem_with_prompt(std::ssize(prompts[i].ids), model, options);
    if (!problem.empty()) throw file_error(rows.origin(i) + ": " + problem);
  }
  return prompts;
}

class generation {
 public:
  explicit generation(settings& asked)
      : asked_(asked),
        opened_(open_model(asked.model.request)),
        weights_(opened_.base),
        options_(asked.sampling.options_for(weights_,
                                            opened_.adapter ? opened_.adapter->folder() : "")) {
    asked.model.report_quantization(weights_, std::cerr);
    if (opened_.adapter) model_.adapter = &*opened_.adapter;
    rows_ =
        examples::open_data(asked.data, weights_,
                            {.vocabulary = weights_.vocabulary(weights_.resolve(model_).adapter)});
    prompts_ = prompts_in(rows_, weights_.config(), options_);
  }

  template <class T, class First, class... Rest>
  void operator()(T /*type*/, First /*device*/, Rest... /*devices*/) {
    constexpr std::size_t devices = 1 + sizeof...(Rest);
    plan({dtype_of<T>, First::kind, devices},
         plan_devices<First, Rest...>(asked_.model.memory_limits()));
    const decoder<any_family, T, First, Rest...> model(weights_, model_);
    (synchronize<First>(), ..., synchronize<Rest>());  // loading is no part of the time reported
    asked_.model.loading.erase();
    write_all(devices,
              [&](const std::vector<token_row>& some, std::span<const std::uint64_t> keys) {
                return generate(model, some, options_, keys);
              });
  }

 private:
  using completer = std::function<std::vector<completion>(const std::vector<token_row>&,
                                                          std::span<const std::uint64_t>)>;

  void plan(generation_workload work, const std::vector<plan_device>& devices) {
    for (const token_row& prompt : prompts_) {
      work.prompts.push_back(std::ssize(prompt.ids));
      work.image_tokens = std::max(work.image_tokens, prompt.image_tokens());
      for (const row_image& each : prompt.images)
        work.largest_image = std::max(work.largest_image, each.place.tokens());
    }
    const split_choice split = asked_.model.split(weights_);
    split_plan chosen;
    do {
      chosen = plan_split(generation_costs(weights_, model_, options_, work), devices, split);
    } while (!chosen.fits() && lower_defaults());
    if (asked_.verbose)
      std::cerr << "the plan, in " << to_string(work.type) << ":\n" << to_string(chosen);
    try {
      model_.blocks = chosen.blocks();
    } catch (const out_of_memory& error) {
      throw out_of_memory(
          std::string(error.what()) + "; the longest prompt has " +
          std::to_string(std::ranges::max(work.prompts)) +
          " tokens; try a lower --batch, --samples or --new-tokens, or --quantize nf4");
    }
  }

  /// A generation_config.json may allow as many tokens as the context has, and the KV cache is made
  /// for all of them. The batch gives way first, as it changes no token.
  bool lower_defaults() {
    if (!asked_.sampling.has("--batch") && options_.batch / 2 >= options_.samples) {
      options_.batch /= 2;
      return true;
    }
    if (asked_.sampling.has("--new-tokens") || options_.new_tokens <= 1024) return false;
    options_.new_tokens /= 2;
    shortened_ = true;
    return true;
  }

  /// Says so if a completion ended earlier than was asked.
  void report_cut(const completion& made, std::size_t prompt) const {
    const bool no_memory =
        shortened_ && !made.stopped && std::ssize(made.tokens) == options_.new_tokens;
    if (!made.context_full && !no_memory) return;
    std::cerr << "generate: " << rows_.origin(prompt) << ": the completion ends after "
              << made.tokens.size() << " tokens, "
              << (made.context_full
                      ? "at the model's context of " + std::to_string(weights_.config().context)
                      : "as the memory holds no more")
              << '\n';
  }

  /// As many prompts at a time as the devices take, so that the first answers show early.
  void write_all(std::size_t devices, const completer& complete) const {
    const auto start = std::chrono::steady_clock::now();
    const std::size_t most = devices * static_cast<std::size_t>(std::max<std::int64_t>(
                                           options_.batch / options_.samples, 1));
    std::size_t tokens = 0;
    for (std::size_t next = 0; next < prompts_.size();) {
      std::vector<token_row> some;
      std::vector<std::uint64_t> keys;
      for (; next < prompts_.size() && some.size() < most; ++next) {
        some.push_back(prompts_[next]);
        keys.push_back(next);
      }
      const std::vector<completion> made = complete(some, keys);
      for (std::size_t i = 0; i < made.size(); ++i) {
        const completion& each = made[i];
        nlohmann::ordered_json line{
            {"tokens", each.tokens}, {"logprobs", each.log_probs}, {"stopped", each.stopped}};
        if (each.context_full) line["context_full"] = true;
        std::cout << line << '\n';
        report_cut(each, keys[i / static_cast<std::size_t>(options_.samples)]);
        tokens += each.tokens.size();
      }
      if (!std::cout.flush()) throw file_error("cannot write to standard output");
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    if (asked_.verbose) std::cerr << tokens << " tokens in " << seconds.count() << " s\n";
  }

  settings& asked_;
  opened_model opened_;
  decoder_weights<any_family> weights_;
  generation_options options_;
  bool shortened_ = false;  ///< the default of the new tokens did not fit
  decoder_options model_;
  token_dataset rows_;
  std::vector<token_row> prompts_;
};

}  // namespace

int main(int argc, char** argv) try {
  examples::command_line flags("generate",
                               "Completes prompts, as the model's generation_config.json says.");
  settings asked;
  describe(flags, asked);
  if (!flags.parse(argc, argv)) return 0;
  generation work(asked);
  with_type_and_devices(asked.model.type(), asked.model.devices, std::ref(work));
} catch (const std::exception& error) {
  return examples::failed("generate", error);
}
