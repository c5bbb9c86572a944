// Sequences of similar length, padded to one length, so that a few launches take all of a batch's
// sequences.
#pragma once

#include <berth/detail/backend/kernels/attention.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/map.hpp>

#include <functional>
#include <tuple>
#include <vector>

namespace berth::detail {

/// The queries and the keys of each sequence. Sequences are packed.
using sequence_lengths = std::vector<token_counts>;

inline token_counts sum_of(std::span<const token_counts> sequences) {
  token_counts sum;
  for (const token_counts sequence : sequences)
    sum = {sum.queries + sequence.queries, sum.keys + sequence.keys};
  return sum;
}

inline token_counts longest_of(std::span<const token_counts> sequences) {
  token_counts most;
  for (const token_counts sequence : sequences)
    most = {larger(most.queries, sequence.queries), larger(most.keys, sequence.keys)};
  return most;
}

/// The matrix `x` as [tokens, heads, size], with the same distance between its tokens.
inline array as_heads(array x, i64 size) {
  x.extents = {x.extents[0], x.extents[1] / size, size};
  x.strides = {x.strides[0], size, 1};
  return x;
}

/// How sequences are bucketed into batches.
struct padding_rule {
  std::function<i64(i64)> padded;  ///< the length that a sequence would get by itself
  std::function<i64(token_counts)> most_sequences;  ///< of these padded lengths
  i64 most_waste = 0;  ///< tokens of further padding that one more batch's launches are worth
};

class padded_batch {
 public:
  /// An array [tokens, heads, d] in which only the first axis may have gaps, and its counterpart.
  /// That is dense, and has the elements of [groups, sequences, length, heads / groups, d].
  struct pair {
    array packed, padded;
    bool by_key = false;
  };

  /// Buckets the sequences that have a query or a key, the longest in the first batch.
  BERTH_LAZY static std::vector<padded_batch> batches_of(device& place,
                                                         const sequence_lengths& sequences,
                                                         const padding_rule& rule) {
    std::vector<sequence_span> spans;
    token_counts first;
    for (const token_counts sequence : sequences) {
      if (sequence != token_counts{}) spans.push_back({first, sequence});
      first = {first.queries + sequence.queries, first.keys + sequence.keys};
    }
    std::ranges::sort(spans, {}, [](const sequence_span& sequence) {
      return std::tuple(-sequence.length.keys, -sequence.length.queries, sequence.first);
    });
    const array table =
        upload(place, dtype::u8, {spans.size() * sizeof(sequence_span)}, spans.data());
    std::vector<padded_batch> all;
    i64 needed = 0;  // the queries and keys of the last batch's sequences, each padded by itself
    for (std::size_t i = 0; i < spans.size(); ++i) {
      const token_counts own{rule.padded(larger<i64>(spans[i].length.queries, 1)),
                             rule.padded(larger<i64>(spans[i].length.keys, 1))};
      const i64 count = all.empty() ? 0 : all.back().count() + 1;
      token_counts length = all.empty() ? own : longest_of(std::array{all.back().length_, own});
      needed += own.queries + own.keys;
      if (all.empty() || count > rule.most_sequences(length) ||
          count * (length.queries + length.keys) - needed > 2 * rule.most_waste) {
        all.push_back(padded_batch(table, i));
        length = own;
        needed = own.queries + own.keys;
      }
      all.back().length_ = length;
      all.back().sequences_.push_back(spans[i].length);
      all.back().aligned_ = all.back().aligned_ && spans[i].first.queries == spans[i].first.keys &&
                            spans[i].length.queries == spans[i].length.keys;
    }
    return all;
  }

  const sequence_lengths& sequences() const { return sequences_; }  ///< their real lengths
  i64 count() const { return std::ssize(sequences_); }
  token_counts length() const { return length_; }
  const sequence_span* spans() const { return table_.read().as<sequence_span>() + first_sequence_; }

  /// Padding is 0.
  void pad(const std::vector<pair>& arrays, i64 groups) const {
    copy(arrays, groups, /*back=*/false);
  }
  void unpad(const std::vector<pair>& arrays, i64 groups) const {
    copy(arrays, groups, /*back=*/true);
  }

 private:
  padded_batch(array table, std::size_t first_sequence)
      : table_(std::move(table)), first_sequence_(first_sequence) {}

  BERTH_LAZY void copy(const std::vector<pair>& arrays, i64 groups, bool back) const {
    for (const bool by_key : {false, true}) {
      pad_sequences_kernel kernel;
      kernel.spans = spans();
      kernel.by_key = by_key;
      kernel.sequences = count();
      kernel.length = by_key ? length_.keys : length_.queries;
      kernel.groups = groups;
      kernel.back = back;
      int used = 0;
      for (const auto& [packed, padded, is_by_key] : arrays) {
        if ((is_by_key && !aligned_) != by_key) continue;
        const i64 span = packed.extents[1] * packed.extents[2] / groups;
        kernel.operands[used++] = {back ? packed.write_rows() : packed.read_rows(),
                                   back ? padded.read() : padded.write(), span};
        kernel.widest = larger(kernel.widest, span);
      }
      launch(table_.place(), kernel);
    }
  }

  array table_;  ///< of the spans of all sequences
  std::size_t first_sequence_;
  sequence_lengths sequences_;
  token_counts length_;
  bool aligned_ = true;  ///< queries and keys are the same tokens, so one launch copies both
};

}  // namespace berth::detail
