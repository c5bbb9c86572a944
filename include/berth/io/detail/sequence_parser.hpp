// Parsing one sequence of a JSON Lines data file.
#pragma once

#include <berth/base/detail/text.hpp>
#include <berth/io/detail/json.hpp>
#include <berth/io/image.hpp>

#include <cmath>
#include <optional>

namespace berth::detail {

/// Enough for a million tokens with every list that a sequence can have.
inline constexpr i64 max_sequence_values = 10'000'000;

/// Data frames write whole numbers as 7.0, and masks as true and false.
BERTH_LAZY inline std::optional<std::int32_t> int32_in(const nlohmann::json& item,
                                                       bool allows_bool) {
  if (allows_bool && item.is_boolean()) return item.get<bool>() ? 1 : 0;
  if (!item.is_number()) return std::nullopt;
  const auto value = item.get<double>();
  if (value != std::floor(value) || std::abs(value) > std::numeric_limits<std::int32_t>::max())
    return std::nullopt;
  return static_cast<std::int32_t>(value);
}

/// Extracts the known fields of a line. The remaining keys are its extras.
class sequence_fields {
 public:
  using list = std::vector<std::int32_t>;

  BERTH_LAZY sequence_fields(const std::string& line, std::string where)
      : where_(std::move(where)) {
    require<file_error>(!trimmed(line).starts_with('['), where_,
                        ": this is a JSON list; write one object a line (JSON Lines)");
    try {
      left_ = parse_json(line, where_, max_sequence_values);
    } catch (const file_error& error) {
      // The parser's own line number is always 1, which would mislead.
      std::string message = error.what();
      constexpr std::string_view own = "line 1, ";
      if (const auto at = message.find(own, where_.size()); at != std::string::npos)
        message.erase(at, own.size());
      throw file_error(message);
    }
    require<file_error>(left_.is_object(), where_, ": this is not a JSON object");
  }

  BERTH_LAZY nlohmann::json take_value(const char* key) {
    nlohmann::json value = std::move(left_[key]);
    left_.erase(key);
    return value;
  }

  /// Nothing if the key is absent or null.
  BERTH_LAZY std::optional<list> take(const char* key, bool allows_bool = false) {
    const nlohmann::json items = take_value(key);
    if (items.is_null()) return std::nullopt;
    require<file_error>(items.is_array(), where_, ": ", key, " is not a list");
    list values;
    values.reserve(items.size());
    for (const nlohmann::json& item : items.get_ref<const nlohmann::json::array_t&>()) {
      const auto value = int32_in(item, allows_bool);
      if (!value) {
        fail<file_error>(where_, ": ", key, " has ", printable(item.dump()), " at position ",
                         values.size(), ", not a 32-bit integer");
      }
      values.push_back(*value);
    }
    return values;
  }

  /// One value per token; empty if the key is absent.
  BERTH_LAZY list take_for_tokens(const char* key, std::size_t tokens, bool allows_bool = false) {
    auto values = take(key, allows_bool);
    if (!values) return {};
    require<file_error>(values->size() == tokens, where_, ": there are ", tokens,
                        " input_ids, but ", values->size(), " ", key, " values");
    return std::move(*values);
  }

  BERTH_LAZY list take_mask(const char* key, std::size_t tokens) {
    list mask = take_for_tokens(key, tokens, true);
    for (std::size_t i = 0; i < mask.size(); ++i) {
      if (mask[i] != 0 && mask[i] != 1)
        fail<file_error>(where_, ": ", key, " has ", mask[i], " at position ", i, ", not 0 or 1");
    }
    return mask;
  }

  /// `position_ids`, or else what the `seq_lengths` of TRL's packed datasets imply; or empty.
  BERTH_LAZY list take_positions(std::size_t tokens) {
    list positions = take_for_tokens("position_ids", tokens);
    const auto lengths = take("seq_lengths");
    if (!positions.empty() || !lengths) return positions;
    for (const std::int32_t length : *lengths) {
      require<file_error>(length >= 0 && std::cmp_less_equal(length, tokens - positions.size()),
                          where_, ": seq_lengths has ", length, ", which does not fit the ", tokens,
                          " input_ids");
      for (std::int32_t position = 0; position < length; ++position) positions.push_back(position);
    }
    require<file_error>(positions.size() == tokens, where_, ": there are ", tokens,
                        " input_ids, but seq_lengths add up to ", positions.size());
    return positions;
  }

  /// The remaining keys as JSON text; empty if there are none.
  BERTH_LAZY std::string rest() const { return left_.empty() ? "" : left_.dump(); }

 private:
  std::string where_;
  nlohmann::json left_;
};

struct parsed_sequence {  // NOLINT(bugprone-exception-escape): as nlohmann::json itself
  std::vector<std::int32_t> ids, labels, document_starts;
  nlohmann::json images;  ///< null unless the model takes images
  std::string extras;
};

/// Applies a sequence's masks as TRL's collator does. `where` starts an error's message.
BERTH_LAZY inline parsed_sequence parse_sequence(const std::string& line, const std::string& where,
                                                 std::int32_t ignored,
                                                 const std::optional<image_settings>& model) {
  sequence_fields fields(line, where);
  const auto ids = fields.take("input_ids");
  require<file_error>(ids.has_value(), where, ": input_ids is missing; tokenize the text first");
  const std::size_t tokens = ids->size();
  auto labels = fields.take_for_tokens("labels", tokens);
  if (labels.empty()) {
    labels = *ids;
    if (model)
      std::ranges::replace(labels, model->token, ignored);  // image tokens are not predicted
  }
  for (const char* key : {"completion_mask", "assistant_masks"}) {
    const auto counts = fields.take_mask(key, tokens);
    for (std::size_t i = 0; i < counts.size(); ++i) {
      if (counts[i] == 0) labels[i] = ignored;
    }
  }
  const auto attended = fields.take_mask("attention_mask", tokens);
  const auto positions = fields.take_positions(tokens);

  parsed_sequence row;
  if (model) {
    for (const char* key : {"video", "videos"})
      require<file_error>(inactive(fields.take_value(key)), where, ": the sequence has ", key,
                          ", but berth takes no video");
    row.images = fields.take_value("images");
  }
  row.extras = fields.rest();
  i64 previous = 0;
  for (std::size_t i = 0; i < tokens; ++i) {
    if (!attended.empty() && attended[i] == 0) continue;
    // RoPE sees only differences, so the first document may begin at any position.
    const bool follows = !positions.empty() && !row.ids.empty();
    if (follows && positions[i] == 0) {
      row.document_starts.push_back(static_cast<std::int32_t>(row.ids.size()));
      labels[i] = ignored;  // nothing in its document comes before it
    } else if (follows && positions[i] != previous + 1) {
      fail<file_error>(where, ": position_ids has ", positions[i], " after ", previous,
                       " at position ", i, "; they must rise by 1, or restart at 0");
    }
    if (!positions.empty()) previous = positions[i];
    row.ids.push_back((*ids)[i]);
    row.labels.push_back(labels[i]);
  }
  return row;
}

}  // namespace berth::detail
