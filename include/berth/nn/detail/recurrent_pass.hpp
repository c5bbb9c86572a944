// What recurrent layers share: the table of packed sequences, and the states during generation.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/kernels/recurrent.hpp>
#include <berth/nn/cache.hpp>

#include <numeric>

namespace berth::detail {

/// A `sequence_table`. Its size depends only on the tokens, so that a plan holds for any packing.
class packed_sequences {
 public:
  /// Each token is a sequence.
  explicit packed_sequences(i64 tokens) : tokens_(tokens), chunks_(tokens), sequences_(tokens) {}

  packed_sequences(device& place, i64 tokens, const std::vector<i64>& lengths) : tokens_(tokens) {
    std::vector<int> all(static_cast<std::size_t>(3 * (tokens + 1)));
    int *positions = all.data(), *starts = positions + tokens + 1, *firsts = starts + tokens + 1;
    for (int token = 0; const i64 length : lengths) {
      for (int position = 0; position < length; ++position, ++token) {
        positions[token] = position;
        if (position == 0) firsts[sequences_++] = static_cast<int>(chunks_);
        if (position % sequence_table::chunk_size == 0) starts[chunks_++] = token;
      }
    }
    starts[chunks_] = static_cast<int>(tokens);
    firsts[sequences_] = static_cast<int>(chunks_);
    lists_ = upload(place, dtype::i32, {all.size()}, all.data());
  }

  sequence_table read() const {
    const int* lists = lists_.read().as<int>();
    const i64 stride = lists_ ? tokens_ + 1 : 0;
    return {lists, lists + stride, lists + 2 * stride, tokens_, chunks_, sequences_};
  }

 private:
  array lists_;
  i64 tokens_, chunks_ = 0, sequences_ = 0;
};

/// Float states of a fixed size for each sequence of a generation. A finished sequence keeps its
/// slot, so `keep` copies none.
template <int...>  // as with BERTH_LAZY, for its virtual functions
class recurrent_state final : public layer_state {
 public:
  enum kind : std::uint8_t { convolution, delta_rule };

  explicit recurrent_state(const cache_plan& plan)
      : samples_(plan.samples),
        sequences_(std::ssize(plan.prompts) * plan.samples),
        slots_(static_cast<std::size_t>(sequences_)) {
    std::iota(slots_.begin(), slots_.end(), 0);
  }

  /// For a prefill from `first_prompt` on, or without that for a step. The first use allocates.
  state_slots write(device& place, kind which, i64 size, std::optional<i64> first_prompt) {
    array& own = values_[which];
    if (!own) own = allocate(place, dtype::f32, {sequences_, size});
    if (!table_) upload_slots(place);
    require(own.extents[1] == size,
            "generation_state: it holds recurrent states of another size; each layer needs a state "
            "of its own");
    auto* first = own.write().as<float>();
    if (first_prompt) return {first + *first_prompt * samples_ * size, nullptr, size, samples_};
    return {first, table_.read().as<int>(), size, 1};
  }

  void keep(const std::vector<i64>& sequences) override {
    std::vector<int> kept;
    kept.reserve(sequences.size());
    for (const i64 row : sequences) kept.push_back(slots_[static_cast<std::size_t>(row)]);
    slots_ = std::move(kept);
    if (table_) upload_slots(table_.place());
  }

  std::size_t bytes() const override {
    std::size_t sum = 0;
    for (const array& each : {table_, values_[0], values_[1]}) sum += each ? each.bytes() : 0;
    return sum;
  }

  std::shared_ptr<layer_state> copied_to(device& place) const override {
    auto copy = std::make_shared<recurrent_state>(*this);
    for (array* each : {&copy->table_, &copy->values_[0], &copy->values_[1]}) {
      if (*each)
        *each = &place == &each->place() ? copied(*each, each->type) : moved_to(place, *each);
    }
    return copy;
  }

 private:
  void upload_slots(device& place) {
    table_ = {};
    table_ = upload(place, dtype::i32, {slots_.size()}, slots_.data());
  }

  i64 samples_, sequences_;
  std::vector<int> slots_;  ///< of the unfinished sequences
  array table_;             ///< the same on the device
  std::array<array, 2> values_;
};

/// One pass of a recurrent layer: in training, a prefill or a decoding step.
struct recurrent_pass {
  packed_sequences sequences;
  recurrent_state<>* state = nullptr;
  std::optional<i64> first_prompt{};

  bool resumes() const { return state != nullptr && !first_prompt; }

  state_slots slots(device& place, recurrent_state<>::kind which, i64 size) const {
    return state != nullptr ? state->write(place, which, size, first_prompt) : state_slots{};
  }

  /// Checks the `lengths` of the rows of `x`, and advances `cache`, which is optional.
  BERTH_LAZY static recurrent_pass start(const char* operation, const array& x,
                                         std::vector<i64> lengths, block_state* cache) {
    const i64 tokens = x.extents[0];
    require(tokens < std::numeric_limits<int>::max(), operation, ": ", tokens,
            " tokens are too many for one call");
    if (lengths.empty()) lengths = {tokens};
    i64 covered = 0;
    for (const i64 length : lengths) {
      require(length >= 0 && length <= tokens, operation, ": one of the lengths is ", length,
              ", but there are ", tokens, " tokens");
      covered += length;
    }
    require(covered == tokens, operation, ": the lengths add up to ", covered, ", but there are ",
            tokens, " tokens");
    recurrent_pass pass{packed_sequences(tokens)};
    if (cache != nullptr) {
      cache->advance(
          lengths,
          [](const cache_plan& plan) -> std::shared_ptr<layer_state> {
            return std::make_shared<recurrent_state<>>(plan);
          },
          [&](layer_state& layer, std::optional<i64> prompt) {
            pass.state = &layer.as<recurrent_state<>>();
            pass.first_prompt = prompt;
          });
    }
    if (!pass.resumes()) pass.sequences = {x.place(), tokens, lengths};
    return pass;
  }
};

}  // namespace berth::detail
