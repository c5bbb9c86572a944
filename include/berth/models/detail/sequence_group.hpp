// Sequences that go through a decoder's devices together, a token at a time.
//
// After the prefill, decode steps are queued in bursts. Within a burst, each token goes from the
// sampler to the embedding without a host wait. The host then reads the burst's tokens, and drops
// the sequences that have stopped.
#pragma once

#include <berth/base/error.hpp>
#include <berth/detail/backend/copy.hpp>
#include <berth/detail/math/random.hpp>
#include <berth/models/detail/decoder_core.hpp>
#include <berth/models/generation_options.hpp>
#include <berth/nn/decoding.hpp>
#include <berth/nn/embedding.hpp>
#include <berth/nn/sample.hpp>

#include <cmath>
#include <numeric>

namespace berth::detail {

/// The most tokens that are queued before the host looks at them.
inline constexpr i64 longest_burst = 32;

inline i64 prompts_per_group(const generation_options& options) {
  return larger<i64>(options.batch / options.samples, 1);
}

/// The most new tokens after a prompt of this length, in a `context` that is 0 if unknown.
inline i64 room_after(i64 prompt, const generation_options& options, i64 context) {
  i64 room = options.new_tokens;
  for (const i64 limit : {options.max_length, context}) {
    if (limit > 0) room = smaller(room, larger<i64>(limit - prompt, 0));
  }
  return room;
}

/// The length of the longest of `runs`, and at least 1.
inline i64 widest(const prompt_list& runs) {
  i64 width = 1;
  for (const auto& run : runs) width = larger(width, std::ssize(run));
  return width;
}

/// A row for each token sequence, padded with -1 on the left, and with `room` more columns on the
/// right.
BERTH_LAZY inline array upload_padded(device& place, const prompt_list& runs, i64 room) {
  const i64 width = widest(runs);
  std::vector<std::int32_t> table(runs.size() * static_cast<std::size_t>(width + room), -1);
  auto row = table.begin();
  for (const auto& run : runs) {
    std::ranges::copy_backward(run, row + width);
    row += width + room;
  }
  return upload(place, dtype::i32, {std::ssize(runs), width + room}, table.data());
}

/// The banned sequences, followed by the stop tokens if those are banned at the start.
BERTH_LAZY inline prompt_list banned_sequences(const generation_options& options, i64 vocabulary) {
  prompt_list runs = options.banned;
  for (const std::int32_t stop : options.stop_tokens) {
    if (options.min_new_tokens > 0 && stop >= 0 && stop < vocabulary) runs.push_back({stop});
  }
  return runs;
}

using cache_list = std::vector<key_value_cache<erased_device>>;

/// `caches` has one for each block of the run.
BERTH_LAZY inline activations through_caches(const block_run& run, activations x,
                                             block_context context, const cache_list& caches) {
  for (std::size_t i = 0; i < run.blocks.size(); ++i) {
    context.cache = caches[i];
    const i64 before = access::of(caches[i])->calls();
    x = run.block(i, x, context);
    require(access::of(caches[i])->calls() == before + 1, "generate: block ",
            run.first_block + static_cast<i64>(i),
            " of this family does not attend once through context.cache; use cached_attention, "
            "an attention_mixer or context.cache.advance, once on each part of it");
  }
  return x;
}

/// A sequence that is being generated.
struct open_sequence {
  completion* result;
  const token_row* prompt;
  i64 limit;  ///< of its new tokens
  u64 key;    ///< of its samples
};

class sequence_group {
 public:
  /// `sequences` has the same number of samples for each of `prefills`. Either no sequence has new
  /// tokens yet, or there is only one, and its prefill includes them.
  sequence_group(const decoder_core& model, const generation_options& options,
                 std::span<const token_row> prefills, std::span<const open_sequence> sequences)
      : model_(&model),
        options_(&options),
        prompts_(prefills),
        head_place_(&model.head_place()),
        earlier_(std::ssize(sequences[0].result->tokens)) {
    const rope_settings& rope = model.family->config().rope;
    cache_plan plan{{}, std::ssize(sequences) / std::ssize(prefills), 0};
    for (const token_row& prefill : prefills) {
      const i64 length = plan.prompts.emplace_back(std::ssize(prefill.ids));
      i64 position = length;
      if (!rope.sections.empty()) {
        for (const row_image& each : prefill.images) position -= positions_saved_by(each.place);
      }
      const bool is_long = length > rope.original_context;
      for (const open_sequence& each :
           sequences.subspan(live_.size(), static_cast<std::size_t>(plan.samples))) {
        const i64 room = each.limit - earlier_;
        live_.push_back({each, position,
                         is_long ? room : smaller(room, rope.original_context + 1 - length),
                         is_long});
        plan.steps = larger(plan.steps, live_.back().steps - 1);
      }
    }
    for (const auto& run : model.runs) {
      const erased_device_scope scope(*run->place);
      cache_list& caches = caches_.emplace_back();
      for (std::size_t i = 0; i < run->blocks.size(); ++i) caches.emplace_back(plan);
    }
    if (!options.penalizes()) return;
    penalties_ = {
        .banned = upload_padded(*head_place_, banned_sequences(options, model.vocabulary), 0),
        .repetition = options.repetition_penalty,
        .ngram = options.no_repeat_ngram};
  }

  bool done() const { return live_.empty(); }

  /// The step at which the next sequence must leave the group. No burst goes beyond it.
  i64 next_limit() const { return std::ranges::min(live_, {}, &sequence::steps).steps; }

  /// Uploads what the tokens from `first` up to `end` need.
  BERTH_LAZY void begin_burst(i64 first, i64 end) {
    first_ = first;
    std::vector<u64> keys;
    std::vector<std::int32_t> ids, positions;
    std::vector<bool> is_long;
    for (const sequence& each : live_) {
      keys.push_back(each.key);
      if (first > 0) ids.push_back(each.result->tokens.back());
    }
    // A token is chosen after reading the one before it.
    for (i64 token = first; token < end; ++token) {
      for (const sequence& each : live_) {
        positions.push_back(static_cast<std::int32_t>(each.position + token - 1));
        is_long.push_back(each.is_long);
      }
    }
    keys_ = upload(*head_place_, dtype::i64, {keys.size()}, keys.data());
    ids_ = upload(*model_->runs[0]->place, dtype::i32, {ids.size()}, ids.data());
    chosen_ = {allocate(*head_place_, dtype::i32, {positions.size()}),
               allocate(*head_place_, dtype::f32, {positions.size()})};
    for (const auto& run : model_->runs) {
      const any_tokens batch = batch_at(*run->place, positions, {});
      contexts_.push_back(run->shared_context(batch, is_long));
      if (reads_tokens()) positions_.push_back(access::of(batch.positions).value);
    }
    if (options_->penalizes()) upload_history(end - first);
  }

  /// Queues the prefill or the decode step that precedes this token, and sends its result to the
  /// head.
  BERTH_LAZY void read_before(i64 token) {
    if (token == 0) return prefill();
    any_tokens step{};
    step.lengths.assign(live_.size(), 1);
    const array ids = std::exchange(ids_, {});
    activations x;
    for (std::size_t d = 0; d < caches_.size(); ++d) {
      const block_run& run = *model_->runs[d];
      const erased_device_scope scope(*run.place);
      if (reads_tokens()) {
        access::raw(step.ids) = moved_to(*run.place, ids);
        access::raw(step.positions) = part_for(token, positions_[d]);
      }
      block_context context = contexts_[d];
      context.lengths = step.lengths;
      for (auto* table : {&context.rotary, &context.window_rotary}) {
        if (table->has_value()) access::raw(*table) = part_for(token, access::of(*table).value);
      }
      context.own = model_->family->make_context(step);
      x = d == 0 ? model_->enter(model_->embed(ids), step) : sent_to(*run.place, x);
      x = through_caches(run, std::move(x), std::move(context), caches_[d]);
    }
    hidden_ = moved_to(*head_place_, x[0].value);
  }

  /// Queues the head and the sampler, and sends the tokens to the embedding.
  BERTH_LAZY void choose(i64 token) {
    const array logits = logits_of(model_->final_norm(std::exchange(hidden_, {})).value);
    const sampled_arrays own{part_for(token, chosen_.tokens), part_for(token, chosen_.log_probs)};
    const float softcap = model_->family->config().logit_softcap;
    if (options_->penalizes()) {
      const bool may_stop = earlier_ + token >= options_->min_new_tokens;
      penalties_.bans = may_stop ? std::ssize(options_->banned) : penalties_.banned.extents[0];
      sample_penalized(own, logits, keys_, earlier_ + token, softcap, options_->sampling,
                       penalties_);
    } else {
      sample_into(own, logits, keys_, earlier_ + token, softcap, options_->sampling);
    }
    ids_ = moved_to(*model_->runs[0]->place, own.tokens);
  }

  /// Waits for the burst.
  BERTH_LAZY void end_burst() {
    const auto count = static_cast<std::size_t>(chosen_.tokens.elements());
    std::vector<std::int32_t> tokens(count);
    std::vector<float> log_probs(count);
    download(tokens.data(), chosen_.tokens);
    download(log_probs.data(), chosen_.log_probs);
    contexts_.clear();
    positions_.clear();
    chosen_ = {};
    keys_ = ids_ = penalties_.history = {};

    std::vector<i64> rows;
    for (std::size_t row = 0; row < live_.size(); ++row) {
      completion& result = *live_[row].result;
      for (std::size_t at = row; at < count && !result.stopped; at += live_.size()) {
        require<not_finite>(std::isfinite(log_probs[at]),
                            "generate: the logits are not finite; check the weights, and in f16 "
                            "try another type",
                            options_->penalizes() ? "; or else all tokens are banned" : "");
        result.tokens.push_back(tokens[at]);
        result.log_probs.push_back(log_probs[at]);
        result.stopped = std::ranges::count(options_->stop_tokens, tokens[at]) > 0;
        if (options_->on_token) result.cancelled = !options_->on_token(result) && !result.stopped;
      }
      if (!leaves(live_[row]))
        rows.push_back(static_cast<i64>(row));
      else if (!result.stopped && std::ssize(result.tokens) == live_[row].limit)
        result.context_full =
            live_[row].limit < room_after(std::ssize(live_[row].prompt->ids), *options_, 0);
    }
    if (std::erase_if(live_, [&](const sequence& each) { return leaves(each); }) == 0) return;
    if (done()) caches_.clear();
    for (std::size_t d = 0; d < caches_.size(); ++d) {
      const erased_device_scope scope(
          *model_->runs[d]->place);  // a family's state may make tensors
      for (const auto& cache : caches_[d]) cache.keep(rows);
    }
  }

 private:
  struct sequence : open_sequence {
    i64 position;  ///< of its first token in this group
    i64 steps;     ///< the most tokens that it gets in this group
    bool is_long;  ///< it takes LongRoPE's long frequencies, if there are any
  };

  bool leaves(const sequence& each) const {
    return each.result->stopped || each.result->cancelled ||
           std::ssize(each.result->tokens) == earlier_ + each.steps;
  }

  bool reads_tokens() const { return model_->family->hooks().reads_tokens(); }

  static activations sent_to(device& place, activations x) {
    for (variable& each : x) each = transferred(place, each);
    return x;
  }

  /// On the head's device, to which the shards of a split head send theirs.
  array logits_of(const array& x) const {
    array logits = allocate(*head_place_, dtype::f32, {x.extents[0], model_->vocabulary});
    i64 first = 0;
    for (const weight_data& shard : model_->head) {
      const array columns = sliced(logits, 1, first, shard.extents()[0]);
      const array own =
          model_->splits_head() ? allocate(shard.place(), dtype::f32, columns.extents) : logits;
      pass_context::current().decoding->multiply(own, false, moved_to(shard.place(), x),
                                                 {&shard, 1}, nullptr);
      if (model_->splits_head()) copy_into(columns, own);
      first += columns.extents[1];
    }
    return logits;
  }

  /// Within the burst, the sampler adds its `tokens` on the device.
  void upload_history(i64 tokens) {
    prompt_list past;
    for (const sequence& each : live_) {
      auto& own = past.emplace_back(each.prompt->ids.begin(), each.prompt->ids.end());
      own.insert(own.end(), each.result->tokens.begin(), each.result->tokens.end());
    }
    penalties_.history = upload_padded(*head_place_, past, tokens);
    penalties_.end = widest(past);
  }

  static any_tokens batch_at(device& place, const std::vector<std::int32_t>& positions,
                             any_tokens batch) {
    access::raw(batch.positions) = upload(place, dtype::i32, {positions.size()}, positions.data());
    return batch;
  }

  /// A token's rows of an array that covers the burst.
  array part_for(i64 token, const array& all) const {
    return sliced(all, 0, (token - first_) * std::ssize(live_), std::ssize(live_));
  }

  BERTH_LAZY void prefill() {
    device& first = *model_->runs[0]->place;
    array ends;  // the state of each prompt's last token
    for (std::size_t next = 0; next < prompts_.size();) {
      const auto start = static_cast<i64>(next);
      std::vector<token_row> rows;
      std::vector<std::int32_t> last_tokens;
      i64 tokens = 0;
      do {
        const token_row& prompt = prompts_[next++];
        rows.push_back({prompt.ids, prompt.ids, {}, prompt.images});
        tokens += std::ssize(prompt.ids);
        last_tokens.push_back(static_cast<std::int32_t>(tokens - 1));
      } while (next < prompts_.size() &&
               tokens + std::ssize(prompts_[next].ids) <= first.tuning().decoding.prompt_tokens);

      const packed_rows host(rows, {});
      any_tokens batch{};
      access::raw(batch.ids) = upload(first, dtype::i32, {tokens}, host.ids.data());
      batch.lengths = host.lengths;
      batch.images = host.images;
      activations x{model_->embed(batch)};
      const array ids = reads_tokens() ? access::of(batch.ids).value : array{};
      batch.ids = {};
      for (std::size_t d = 0; d < caches_.size(); ++d) {
        const block_run& run = *model_->runs[d];
        x = sent_to(*run.place, std::move(x));
        any_tokens local = batch_at(*run.place, host.positions, batch);
        if (ids) access::raw(local.ids) = moved_to(*run.place, ids);
        if (d == 0) x = model_->enter(x[0], local);
        x = through_caches(run, std::move(x), run.context_for(local), caches_[d]);
      }
      const array& hidden = x[0].value;
      device& last = hidden.place();
      if (!ends) ends = allocate(last, hidden.type, {std::ssize(prompts_), hidden.extents[1]});
      const array index = upload(last, dtype::i32, {last_tokens.size()}, last_tokens.data());
      assign(sliced(ends, 0, start, std::ssize(rows)), embed_variable(hidden, index, -1).value);
    }
    hidden_ = moved_to(*head_place_, ends);
  }

  const decoder_core* model_;
  const generation_options* options_;
  std::span<const token_row> prompts_;
  device* head_place_;
  i64 earlier_;  ///< the new tokens that each sequence had before this group
  std::vector<sequence> live_;
  std::vector<cache_list> caches_;  ///< of each device
  penalties penalties_;             ///< on the head's device, if the options have any

  // The burst.
  i64 first_ = 0;
  std::vector<block_context> contexts_;  ///< of each device, for all its tokens
  std::vector<array> positions_;         ///< likewise, if the family reads the tokens
  array keys_;
  sampled_arrays chosen_;
  array ids_;     ///< the latest tokens, on the first device
  array hidden_;  ///< on the head's device
};

}  // namespace berth::detail
