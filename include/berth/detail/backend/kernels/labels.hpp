// The small kernels before and after a loss: from labels to targets, and from tokens to a total.
#pragma once

#include <berth/detail/backend/fault.hpp>
#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/loss.hpp>

namespace berth::detail {

/// The target of an ignored token, and the token of a padding row.
inline constexpr int nothing = -1;

/// Shifts and checks the labels, and works out the divisors.
struct prepare_labels_kernel {
  BERTH_SHARED static constexpr const char* name = "prepare labels";
  static constexpr bool by_row = true;
  static constexpr int max_threads = summary_threads;
  const char* operation = nullptr;
  view labels{};
  i64 tokens = 0, vocabulary = 0, ignore_index = 0;
  i64 shifted_length = 0;  ///< of a sequence, or 0 without a shift
  bool average = false;
  view n_items{};           ///< the divisor, if it is on the device
  float host_n_items = -1;  ///< or on the host; negative to count the labels
  const float* class_weight = nullptr;
  bool smoothing = false;
  i64 most_counted = 0;
  int* targets = nullptr;
  float* losses = nullptr;    ///< gets 0 if ignored, else NaN until it is computed
  int* candidates = nullptr;  ///< optional; gets the token's own number if it counts
  int* selection = nullptr;   ///< with `candidates`; gets `nothing`
  loss_totals* totals = nullptr;
  fault* faults = nullptr;

  struct tally {
    int counted = 0;
    int first_bad = 0x7FFFFFFF;
    double weight = 0, class_total = 0;
  };

  BERTH_HOST_DEVICE grid extent() const {
    return {1, smoothing && class_weight != nullptr ? larger(tokens, vocabulary) : tokens};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/) const {
    const i64 shift = shifted_length != 0 ? 1 : 0;
    tally mine;
    // Neighbouring threads take neighbouring tokens.
    const i64 first = team.first() / Team::width;
    const i64 step = team.step() / Team::width;
    for (i64 token = first; token < tokens; token += step) {
      const bool last =
          shift != 0 && static_cast<u32>(token + 1) % static_cast<u32>(shifted_length) == 0;
      const i64 label = last ? ignore_index : labels.index(token + shift);
      const bool counts = label != ignore_index && label >= 0 && label < vocabulary;
      if (!counts && label != ignore_index)
        mine.first_bad = smaller(mine.first_bad, static_cast<int>(token + shift));
      mine.counted += counts ? 1 : 0;
      if (counts && class_weight != nullptr) mine.weight += class_weight[label];
      targets[token] = counts ? static_cast<int>(label) : nothing;
      losses[token] = label == ignore_index ? 0 : not_a_number;
      if (candidates == nullptr) continue;
      candidates[token] = counts ? static_cast<int>(token) : nothing;
      selection[token] = nothing;
    }
    for (i64 at = first; smoothing && class_weight != nullptr && at < vocabulary; at += step)
      mine.class_total += class_weight[at];
    const tally all = team.reduce(mine, [](const tally& a, const tally& b) {
      return tally{a.counted + b.counted, smaller(a.first_bad, b.first_bad), a.weight + b.weight,
                   a.class_total + b.class_total};
    });
    if (team.leader()) conclude(all);
  }

  BERTH_HOST_DEVICE void conclude(const tally& all) const {
    const auto counted = static_cast<float>(all.counted);
    const bool given = n_items || host_n_items >= 0;
    const float items = n_items ? n_items.get<float>(0) : (given ? host_n_items : counted);
    const auto factor = [&](float divisor) {
      return !average ? 1 : (divisor == 0 ? 0 : 1 / divisor);
    };
    *totals = {factor(class_weight != nullptr && !given ? static_cast<float>(all.weight) : items),
               factor(items),
               class_weight != nullptr ? static_cast<float>(all.class_total)
                                       : static_cast<float>(vocabulary),
               counted};
    if (all.first_bad < tokens) {
      faults->raise(operation, problem::label_outside, labels.index(all.first_bad), all.first_bad,
                    vocabulary);
    } else if (all.counted > most_counted) {
      faults->raise(operation, problem::too_many_counted, most_counted, all.counted);
    } else if (average && all.counted > 0 && !(items > 0)) {
      faults->raise(operation, problem::no_items, convert<i64>(items), all.counted);
    } else {
      return;
    }
    totals->entropy_factor = not_a_number;  // so that bad input gives NaN
  }
};

/// Stream compaction of the candidates that are not `nothing`. On a GPU it is CUB's DeviceSelect.
struct select_tokens_kernel {
  BERTH_SHARED static constexpr const char* name = "select tokens";
  static constexpr bool by_row = true;
  const int* candidates;
  int* selection;
  i64 tokens;

  BERTH_HOST_DEVICE grid extent() const { return {1, 1}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/) const {
    for (i64 token = 0, found = 0; team.leader() && token < tokens; ++token) {
      if (candidates[token] != nothing) selection[found++] = candidates[token];
    }
  }
};

/// Adds up the tokens' losses, and counts the correct predictions.
struct total_loss_kernel {
  BERTH_SHARED static constexpr const char* name = "total loss";
  static constexpr bool by_row = true;
  static constexpr int max_threads = summary_threads;
  i64 tokens;
  view losses;
  float* loss;  ///< optional
  bool accumulate;
  const int* targets;
  const i64* argmax;
  const loss_totals* totals;
  float* accuracy;  ///< optional

  struct tally {
    double loss = 0;
    int correct = 0;
  };

  BERTH_HOST_DEVICE grid extent() const { return {1, tokens}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/) const {
    tally mine;
    for (i64 at = team.first(); at < tokens; at += team.step()) {
      mine.loss += total(team.load(losses + at, tokens - at));
      for (i64 token = at; accuracy != nullptr && token < smaller(at + Team::width, tokens);
           ++token) {
        mine.correct += targets[token] != nothing && targets[token] == argmax[token] ? 1 : 0;
      }
    }
    const tally all = team.reduce(mine, [](const tally& a, const tally& b) {
      return tally{a.loss + b.loss, a.correct + b.correct};
    });
    if (!team.leader()) return;
    if (loss != nullptr) *loss = static_cast<float>(all.loss) + (accumulate ? *loss : 0);
    if (accuracy != nullptr)
      *accuracy = static_cast<float>(all.correct) / larger(totals->counted, 1.0F);
  }
};

/// Raises a fault if a loss that has already accumulated its gradient is scaled before backward.
struct expect_one_kernel {
  BERTH_SHARED static constexpr const char* name = "expect one";
  static constexpr bool by_row = true;
  const char* operation;
  const float* value;
  fault* faults;

  BERTH_HOST_DEVICE grid extent() const { return {1, 1}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/) const {
    if (team.leader() && *value != 1) faults->raise(operation, problem::scaled_after_accumulating);
  }
};

}  // namespace berth::detail
