// Compares generation with the training path, which reads whole sequences and has no KV cache.
#pragma once

#include <berth/berth.hpp>
#include <berth/models/generate.hpp>

#include "support/test.hpp"

namespace testing {

/// The largest difference between the sampler's log-probabilities and those of `token_log_probs`.
template <class D, class Model>
double sampler_error(const Model& model, const berth::prompt_list& prompts,
                     const berth::generation_options& options) {
  using namespace berth;
  const std::vector<completion> results = generate(model, prompts, options);
  REQUIRE(std::ssize(results) == std::ssize(prompts) * options.samples);
  token_dataset rows;
  std::vector<double> sampled;
  for (std::size_t i = 0; i < results.size(); ++i) {
    std::vector<std::int32_t> ids = prompts[i / static_cast<std::size_t>(options.samples)];
    std::vector<std::int32_t> labels(ids.size(), ignored_label);
    sampled.resize(sampled.size() + ids.size() - 1);
    for (auto* list : {&ids, &labels})
      list->insert(list->end(), results[i].tokens.begin(), results[i].tokens.end());
    rows.add({ids, labels});
    sampled.insert(sampled.end(), results[i].log_probs.begin(), results[i].log_probs.end());
    sampled.push_back(0);
  }
  std::vector<token_row> all(rows.size());
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = rows[i];
  const auto scorer =
      model.make_pipeline([](const auto& hidden, const auto& head, const auto& batch) {
        return token_log_probs(hidden, head, batch.targets);
      });
  return largest_error(sampled, doubles(to_vector(scorer.forward({pack_rows<D>(all)})[0])));
}

inline berth::prompt_list made_up_prompts(const std::vector<std::int64_t>& lengths) {
  berth::prompt_list prompts;
  std::int32_t id = 0;
  for (const std::int64_t length : lengths) {
    auto& prompt = prompts.emplace_back();
    while (std::ssize(prompt) < length) prompt.push_back(id = (id * 31 + 17) % 97);
    std::ranges::replace(prompt, 10, 11);  // Mistral 3's image token
  }
  return prompts;
}

inline berth::prompt_list tokens_of(const std::vector<berth::completion>& results) {
  berth::prompt_list tokens;
  for (const berth::completion& each : results) tokens.push_back(each.tokens);
  return tokens;
}

}  // namespace testing
