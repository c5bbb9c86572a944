// Whether a teacher's token ids mean what a student's do.
#pragma once

#include <berth/io/detail/json.hpp>
#include <berth/models/model_weights.hpp>

namespace berth::detail {

/// The ordinary tokens in the checkpoint's tokenizer.json, or null. Added tokens are left out: a
/// base model and its chat version often name their spare ids differently.
inline nlohmann::json ordinary_tokens(const model_weights& weights) {
  if (!weights.source() || !exists(weights.source()->folder() / "tokenizer.json")) return nullptr;
  constexpr i64 most_values = 8'000'000;  // Gemma's has two million
  nlohmann::json file = read_json_file(weights.source()->folder() / "tokenizer.json", most_values);
  if (!file.contains("model") || !file["model"].contains("vocab")) return nullptr;
  nlohmann::json tokens = std::move(file["model"]["vocab"]);
  for (const nlohmann::json& added : file["added_tokens"]) {
    if (tokens.is_object() && added.contains("content") && added["content"].is_string())
      tokens.erase(added["content"].get<std::string>());
  }
  return tokens;
}

inline void require_same_vocabulary(const model_weights& student,
                                    const peft_adapter* student_adapter,
                                    const model_weights& teacher,
                                    const peft_adapter* teacher_adapter) {
  const auto refuse = [&](const auto&... how) {
    const auto name = [](const model_weights& each) {
      return each.source() ? text(" ", each.source()->folder()) : "";
    };
    fail("the teacher", name(teacher), " has another vocabulary than the student", name(student),
         ": ", how..., "; distillation needs two models with one tokenizer");
  };
  const i64 own = student.vocabulary(student_adapter), theirs = teacher.vocabulary(teacher_adapter);
  if (own != theirs) refuse("it has ", theirs, " tokens, not ", own);
  const nlohmann::json tokens = ordinary_tokens(student), others = ordinary_tokens(teacher);
  if (tokens.is_null() || others.is_null() || tokens == others) return;
  if (!tokens.is_object() || !others.is_object())
    return refuse("their tokenizer.json files differ");
  std::size_t common = 0;
  for (const auto& [token, id] : tokens.items()) {
    const auto found = others.find(token);
    if (found == others.end()) continue;
    if (*found != id)
      refuse(nlohmann::json(token).dump(), " is its token ", found->dump(), ", not ", id.dump());
    ++common;
  }
  // One side may only count more of the tokens as added.
  if (common < std::min(tokens.size(), others.size()))
    refuse("each has tokens that the other lacks");
}

}  // namespace berth::detail
