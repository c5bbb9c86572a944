// --stream: completes the prompts on standard input one by one, and writes each token as it comes.
#pragma once

#include <berth/models/generation_options.hpp>

#include <atomic>
#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>

namespace examples {

inline nlohmann::ordered_json json_of(const berth::completion& made) {
  nlohmann::ordered_json line{
      {"tokens", made.tokens}, {"logprobs", made.log_probs}, {"stopped", made.stopped}};
  if (made.context_full) line["context_full"] = true;
  if (made.cancelled) line["interrupted"] = true;
  return line;
}

inline void write_line(const nlohmann::ordered_json& line) {
  if (!(std::cout << line << '\n').flush())
    throw berth::file_error("cannot write to standard output");
}

/// A key of a request, which may be absent.
inline std::vector<std::int32_t> ids_in(const nlohmann::json& request, const char* key) {
  const auto is_id = [](const nlohmann::json& id) {
    return id.is_number_unsigned() && id <= INT32_MAX;
  };
  const nlohmann::json ids =
      request.is_object() ? request.value(key, nlohmann::json::array()) : request;
  if (request.is_object() && ids.is_array() && std::all_of(ids.begin(), ids.end(), is_id))
    return ids;
  throw berth::usage_error(std::string("--stream: a line is no JSON object with token ids in ") +
                           key);
}

/// Runs until standard input ends. `complete(ids, options, key)` gives a prompt's completion.
/// SIGINT ends only the completion under way.
inline void stream(berth::generation_options options, std::int64_t longest_prompt, bool ignore_eos,
                   const std::function<berth::completion(const std::vector<std::int32_t>&,
                                                         const berth::generation_options&,
                                                         std::uint64_t)>& complete) {
  static std::atomic<bool> interrupted;
  std::signal(SIGINT, [](int) { interrupted = true; });
  options.on_token = [](const berth::completion& so_far) {
    if (!so_far.stopped) write_line({{"token", so_far.tokens.back()}});
    return !interrupted;
  };
  write_line({{"longest_prompt", longest_prompt}});
  std::uint64_t key = 0;
  for (std::string line; std::getline(std::cin >> std::ws, line);) {
    interrupted = false;
    const auto request = nlohmann::json::parse(line, nullptr, false);
    const std::vector<std::int32_t> ids = ids_in(request, "input_ids");
    if (std::ssize(ids) > longest_prompt) {
      throw berth::usage_error("--stream: the prompt has " + std::to_string(ids.size()) +
                               " tokens, but may have " + std::to_string(longest_prompt));
    }
    berth::generation_options own = options;
    for (const std::int32_t id : ids_in(request, "stop")) {
      if (!ignore_eos) own.stop_tokens.push_back(id);
    }
    write_line(json_of(complete(ids, own, key++)));
  }
}

}  // namespace examples
