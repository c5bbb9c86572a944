// The order in which groups of sequences are queued, and the stop tokens.
#pragma once

#include <berth/detail/backend/range.hpp>
#include <berth/io/detail/row_images.hpp>
#include <berth/models/detail/generation_estimate.hpp>
#include <berth/models/detail/text_config.hpp>
#include <berth/models/generate.hpp>

namespace berth {
namespace detail {

/// Each device's queue is in order, so no group's work may stand before another's that could run
/// sooner. A head on the first device is therefore queued only with its group's next token, when
/// the other groups have had their turn there.
inline void queue_burst(std::vector<sequence_group>& groups, i64 first, i64 end, bool head_waits) {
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

inline void finish_groups(std::vector<sequence_group>& groups, const generation_options& options,
                          bool head_waits) {
  for (i64 first = 0; first < options.new_tokens && !groups.empty();) {
    // Tokens after a stop token are wasted, and each wait lets the devices run dry.
    const i64 burst =
        options.stop_tokens.empty() ? longest_burst : std::clamp<i64>(first / 2, 4, longest_burst);
    const i64 end = smaller(first + burst, options.new_tokens);
    queue_burst(groups, std::exchange(first, end), end, head_waits);
    for (sequence_group& group : groups) group.end_burst();
    std::erase_if(groups, [](const sequence_group& group) { return group.done(); });
  }
}

inline void check_prompts(std::span<const token_row> prompts, const decoder_core& model) {
  const i64 vocabulary = model.head.extents()[0];
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    const token_row& row = prompts[i];
    require(!row.ids.empty(), "generate: prompt ", i, " has no tokens");
    require(row.document_starts.empty(), "generate: prompt ", i, " packs several documents");
    for (const std::int32_t id : row.ids) {
      require(id >= 0 && id < vocabulary, "generate: the token id ", id, " of prompt ", i,
              " is outside the vocabulary of ", vocabulary);
    }
    const auto problem = problem_with_images(row.ids, row.images, model.family->config().images);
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
}

BERTH_OUT_OF_LINE std::vector<completion> generate_with(const decoder_core& model,
                                                        std::span<const token_row> prompts,
                                                        const generation_options& options,
                                                        std::span<const u64> keys) {
  check_generation(options);
  check_prompts(prompts, model);
  require(keys.empty() || keys.size() == prompts.size(), "generate: there are ", keys.size(),
          " keys for ", prompts.size(), " prompts; give one for each, or none");
  std::vector<u64> indices(prompts.size());
  std::iota(indices.begin(), indices.end(), 0);
  if (keys.empty()) keys = indices;

  const decoding scope;
  const auto samples = static_cast<std::size_t>(options.samples);
  const std::size_t devices = model.runs.size();
  const std::size_t most = devices * static_cast<std::size_t>(prompts_a_group(options));
  std::vector<completion> results(prompts.size() * samples);
  for (std::size_t start = 0; start < prompts.size(); start += most) {
    const std::size_t count = std::min(most, prompts.size() - start);
    std::vector<sequence_group> groups;
    for (std::size_t g = 0; g < devices; ++g) {
      const std::size_t first = start + count * g / devices;
      const std::size_t own = start + count * (g + 1) / devices - first;
      if (own == 0) continue;
      groups.emplace_back(model, options, prompts.subspan(first, own), keys.subspan(first, own),
                          std::span(results).subspan(first * samples, own * samples));
    }
    finish_groups(groups, options, model.tied && devices > 1);
  }
  return results;
}

}  // namespace detail

BERTH_OUT_OF_LINE std::vector<std::int32_t> stop_tokens_of(const model_weights& weights) {
  using namespace detail;
  const std::filesystem::path folder = weights.source() ? weights.source()->folder() : "";
  const std::filesystem::path own = folder / "generation_config.json";
  const bool has_own = weights.source() && exists(symlink_status(own));
  const std::filesystem::path path = has_own ? own : folder / "config.json";
  const nlohmann::json file = has_own ? read_json_file(own) : weights.config_json();
  require_of(path, file.is_object(), "the file is not a JSON object");
  const nlohmann::json& given = text_setting(file, "eos_token_id");
  std::vector<std::int32_t> tokens;
  for (const nlohmann::json& id : given) {  // a single number is a list of one, and null of none
    const i64 token = given.is_object() ? -1 : count_in(id);
    require_of(path, token >= 0 && token <= std::numeric_limits<std::int32_t>::max(),
               "eos_token_id is ", printable(given.dump()), ", not a token id or a list of them");
    tokens.push_back(static_cast<std::int32_t>(token));
  }
  return tokens;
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
  return detail::generation_estimate(weights, weights.resolve(model), options, work.type, work.kind,
                                     static_cast<std::int64_t>(work.devices), work.prompts)
      .model(work.image_tokens, work.largest_image);
}

}  // namespace berth
