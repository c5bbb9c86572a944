// Checking the prompts, and scheduling groups of sequences over the devices.
#pragma once

#include <berth/detail/backend/range.hpp>
#include <berth/io/detail/sequence_images.hpp>
#include <berth/models/detail/generation_config.hpp>
#include <berth/models/detail/generation_estimate.hpp>
#include <berth/models/generate.hpp>

namespace berth {
namespace detail {

/// A stream runs in order, so blocked work must not be queued ahead of work that is ready. A tied
/// head on the first device is therefore queued with its group's next step, after the other groups'
/// blocks.
BERTH_LAZY inline void queue_burst(std::vector<sequence_group>& groups, i64 first, i64 end,
                                   bool head_waits) {
  for (sequence_group& group : groups) group.begin_burst(first, end);
  for (i64 token = first; token < end; ++token) {
    const profiler_range range(token == 0 ? "prompts" : "next token");
    for (sequence_group& group : groups) {
      if (head_waits && token > first) group.choose(token - 1);
      group.read_before(token);
      if (!head_waits) group.choose(token);
    }
  }
  if (!head_waits) return;
  for (sequence_group& group : groups) group.choose(end - 1);
}

BERTH_LAZY inline void finish_groups(std::vector<sequence_group>& groups,
                                     const generation_options& options, bool head_waits) {
  for (i64 first = 0; first < options.new_tokens && !groups.empty();) {
    // Tokens after a stop token are wasted, and each host wait idles the devices.
    const i64 burst =
        options.stop_tokens.empty() ? longest_burst : std::clamp<i64>(first / 2, 4, longest_burst);
    i64 end = first + (options.on_token ? 1 : burst);
    for (const sequence_group& group : groups) end = smaller(end, group.next_limit());
    queue_burst(groups, std::exchange(first, end), end, head_waits);
    for (sequence_group& group : groups) group.end_burst();
    std::erase_if(groups, [](const sequence_group& group) { return group.done(); });
  }
}

/// Finishes a sequence that has outgrown LongRoPE's original context. Its cached keys have the
/// short frequencies, so it is prefilled again, as in transformers. It runs alone, because it no
/// longer shares a prefill with the other samples of its prompt, and a batch of them could exceed
/// the plan.
BERTH_LAZY inline void finish_long_sequence(const decoder_core& model,
                                            const generation_options& options,
                                            const open_sequence& sequence) {
  std::vector ids(sequence.prompt->ids.begin(), sequence.prompt->ids.end());
  ids.insert(ids.end(), sequence.result->tokens.begin(), sequence.result->tokens.end());
  const token_row prefill{ids, ids, {}, sequence.prompt->images};
  std::vector<sequence_group> alone;
  alone.emplace_back(model, options, std::span(&prefill, 1), std::span(&sequence, 1));
  finish_groups(alone, options, false);
}

BERTH_LAZY inline void check_prompts(std::span<const token_row> prompts, const decoder_core& model,
                                     const generation_options& options) {
  const i64 vocabulary = model.vocabulary;
  for (const auto& run : options.banned) {
    require(!run.empty(), "generate: a banned sequence has no tokens");
    for (const std::int32_t id : run) {
      require(id >= 0 && id < vocabulary, "generate: the banned token id ", id,
              " is outside the vocabulary of ", vocabulary);
    }
  }
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    const token_row& row = prompts[i];
    require(!row.ids.empty(), "generate: prompt ", i, " has no tokens");
    require(row.document_starts.empty(), "generate: prompt ", i, " packs several documents");
    for (const std::int32_t id : row.ids) {
      require(id >= 0 && id < vocabulary, "generate: the token id ", id, " of prompt ", i,
              " is outside the vocabulary of ", vocabulary);
    }
    const decoder_config& config = model.family->config();
    for (const std::string& problem : {problem_with_media(config, row.ids, !row.images.empty()),
                                       problem_with_images(row.ids, row.images, config.images),
                                       problem_with_prompt(std::ssize(row.ids), config, options)})
      require(problem.empty(), "generate: prompt ", i, ": ", problem);
  }
}

BERTH_OUT_OF_LINE void check_generation(const generation_options& options) {
  check_sampling(options.sampling);
  const auto check = [](const char* what, i64 count, i64 least, i64 most) {
    require(count >= least && count <= most, "the number of ", what, " is ", count, ", not from ",
            least, " to ", most);
  };
  check("new tokens", options.new_tokens, 0, 1 << 24);
  check("samples", options.samples, 1, 1 << 16);
  check("sequences in a batch", options.batch, 1, 1 << 16);
  check("tokens of max_length", options.max_length, 0, 1 << 24);
  check("tokens before a stop token", options.min_new_tokens, 0, 1 << 24);
  check("tokens of an n-gram", options.no_repeat_ngram, 0, 1 << 24);
  require(options.repetition_penalty > 0 && std::isfinite(options.repetition_penalty),
          "the repetition penalty is ", options.repetition_penalty,
          ", not a positive number; 1 is for none");
}

BERTH_OUT_OF_LINE std::vector<completion> generate_with(const decoder_core& model,
                                                        std::span<const token_row> prompts,
                                                        const generation_options& options,
                                                        std::span<const u64> keys) {
  check_generation(options);
  check_prompts(prompts, model, options);
  require(keys.empty() || keys.size() == prompts.size(), "generate: there are ", keys.size(),
          " keys for ", prompts.size(), " prompts; give one for each, or none");

  const decoding scope;
  const auto samples = static_cast<std::size_t>(options.samples);
  std::vector<completion> results(prompts.size() * samples);
  std::vector<open_sequence> sequences(results.size());
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    const std::size_t prompt = i / samples;
    sequences[i] = {
        &results[i], &prompts[prompt],
        room_after(std::ssize(prompts[prompt].ids), options, model.family->config().context),
        random_bits(random_bits(options.seed, keys.empty() ? prompt : keys[prompt]), i % samples)};
  }
  const std::size_t devices = model.runs.size();
  const std::size_t most = devices * static_cast<std::size_t>(prompts_per_group(options));
  for (std::size_t start = 0; start < prompts.size(); start += most) {
    const std::size_t count = std::min(most, prompts.size() - start);
    std::vector<sequence_group> groups;
    for (std::size_t g = 0; g < devices; ++g) {
      const std::size_t first = start + count * g / devices;
      const std::size_t own = start + count * (g + 1) / devices - first;
      if (own == 0) continue;
      groups.emplace_back(model, options, prompts.subspan(first, own),
                          std::span(sequences).subspan(first * samples, own * samples));
    }
    finish_groups(groups, options, model.tied && devices > 1);
  }
  for (const open_sequence& each : sequences) {
    if (!each.result->stopped && !each.result->cancelled &&
        std::ssize(each.result->tokens) < each.limit)
      finish_long_sequence(model, options, each);
  }
  return results;
}

BERTH_OUT_OF_LINE std::vector<token_row> rows_of(const prompt_list& prompts) {
  std::vector<token_row> rows;
  rows.reserve(prompts.size());
  for (const auto& ids : prompts) rows.push_back({ids, ids});
  return rows;
}

BERTH_OUT_OF_LINE std::vector<completion> generate_with(const decoder_core& model,
                                                        const prompt_list& prompts,
                                                        const generation_options& options,
                                                        std::span<const u64> keys) {
  return generate_with(model, rows_of(prompts), options, keys);
}

}  // namespace detail

BERTH_OUT_OF_LINE std::vector<std::int32_t> stop_tokens_of(const model_weights& weights,
                                                           const std::filesystem::path& folder) {
  return detail::generation_config(weights, folder).stop_tokens();
}

BERTH_OUT_OF_LINE generation_options generation_defaults(const model_weights& weights,
                                                         const std::filesystem::path& folder,
                                                         std::optional<float> temperature) {
  return detail::generation_config(weights, folder).options(temperature);
}

BERTH_OUT_OF_LINE std::string problem_with_prompt(std::int64_t tokens, const decoder_config& model,
                                                  const generation_options& options) {
  const auto fills = [&](std::int64_t limit, const char* name) {
    return detail::text("the prompt has ", tokens, " tokens, which leaves no room in ", name,
                        " of ", limit);
  };
  if (model.context > 0 && tokens >= model.context)
    return fills(model.context, "the model's context");
  if (options.max_length > 0 && tokens >= options.max_length)
    return fills(options.max_length, "the max_length") + "; set the number of new tokens instead";
  return {};
}

BERTH_OUT_OF_LINE model_cost generation_costs(const model_weights& weights,
                                              const decoder_options& model,
                                              const generation_options& options,
                                              const generation_workload& work) {
  detail::check_generation(options);
  detail::require(work.devices >= 1 && !work.prompts.empty() && std::ranges::min(work.prompts) >= 1,
                  "generation_costs: it needs a device and a prompt, and no prompt may be empty");
  detail::require(work.largest_image <= work.image_tokens &&
                      work.largest_image >= (work.image_tokens == 0 ? 0 : 1),
                  "generation_costs: a prompt cannot have ", work.image_tokens,
                  " tokens of images, and ", work.largest_image, " of the largest");
  detail::require(!model.split_head,
                  "generation_costs: it does not count a split_head; plan without it");
  generation_options most = options;
  most.new_tokens =
      detail::room_after(std::ranges::min(work.prompts), options, weights.config().context);
  return detail::generation_estimate(weights, weights.resolve(model), most, work.type, work.kind,
                                     static_cast<std::int64_t>(work.devices), work.prompts)
      .model(work.image_tokens, work.largest_image);
}

}  // namespace berth
