// Sequences that go through a decoder's devices together, a token at a time.
//
// Tokens are queued in bursts. Within one, each token goes from the sampler to the embedding
// without the host. After it the host reads the burst's tokens, and drops the sequences that have
// stopped.
#pragma once

#include <berth/base/error.hpp>
#include <berth/detail/backend/copy.hpp>
#include <berth/detail/math/random.hpp>
#include <berth/models/detail/decoder_core.hpp>
#include <berth/models/generation_options.hpp>
#include <berth/nn/decoding.hpp>
#include <berth/nn/detail/penalties.hpp>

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

/// A row for each run, padded with -1 on the left, and with `room` more columns on the right.
inline array upload_runs(device& place, const prompt_list& runs, i64 room) {
  const i64 width = widest(runs);
  std::vector<std::int32_t> table(runs.size() * static_cast<std::size_t>(width + room), -1);
  auto row = table.begin();
  for (const auto& run : runs) {
    std::ranges::copy_backward(run, row + width);
    row += width + room;
  }
  return upload(place, dtype::i32, {std::ssize(runs), width + room}, table.data());
}

/// The banned runs, followed by the stop tokens if those are banned at the start.
inline prompt_list runs_to_ban(const generation_options& options, i64 vocabulary) {
  prompt_list runs = options.banned;
  for (const std::int32_t stop : options.stop_tokens) {
    if (options.min_new_tokens > 0 && stop >= 0 && stop < vocabulary) runs.push_back({stop});
  }
  return runs;
}

using cache_list = std::vector<key_value_cache<erased_device>>;

/// `caches` has one for each block of the run.
inline variable through_caches(const block_run& run, variable x,
                               sequence_context<erased_device> context, const cache_list& caches) {
  const erased_device_scope scope(*run.place);
  for (std::size_t i = 0; i < run.blocks.size(); ++i) {
    context.cache = caches[i];
    const i64 before = access::of(caches[i])->calls();
    x = run.blocks[i](x, context);
    require(access::of(caches[i])->calls() == before + 1, "generate: block ",
            run.first_block + static_cast<i64>(i),
            " of this family does not attend once through context.cache; use cached_attention or "
            "an attention_sublayer");
  }
  return x;
}

class sequence_group {
 public:
  /// `results` has the samples of each prompt, and `keys` one for each prompt.
  sequence_group(const decoder_core& model, const generation_options& options,
                 std::span<const token_row> prompts, std::span<const u64> keys,
                 std::span<completion> results)
      : model_(&model), options_(&options), prompts_(prompts), head_place_(&model.head.place()) {
    cache_plan plan{{}, options.samples, 0};
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      plan.prompts.push_back(std::ssize(prompts[i].ids));
      const i64 limit = room_after(plan.prompts[i], options, model.family->config().context);
      plan.steps = larger(plan.steps, limit - 1);
      i64 position = plan.prompts[i];
      if (!model.family->config().rope.sections.empty()) {
        for (const row_image& each : prompts[i].images) position -= positions_saved_by(each.place);
      }
      for (i64 sample = 0; sample < options.samples; ++sample) {
        const u64 key = random_bits(random_bits(options.seed, keys[i]), static_cast<u64>(sample));
        live_.push_back({&results[live_.size()], prompts[i].ids, position, limit, key});
      }
    }
    for (const auto& run : model.runs) {
      const erased_device_scope scope(*run->place);
      cache_list& caches = caches_.emplace_back();
      for (std::size_t i = 0; i < run->blocks.size(); ++i) caches.emplace_back(plan);
    }
    if (!options.penalizes()) return;
    penalties_ = {
        .banned = upload_runs(*head_place_, runs_to_ban(options, model.head.extents()[0]), 0),
        .repetition = options.repetition_penalty,
        .ngram = options.no_repeat_ngram};
  }

  bool done() const { return live_.empty(); }

  /// The number of new tokens at which the next sequence must end. No burst goes beyond it.
  i64 next_limit() const { return std::ranges::min(live_, {}, &sequence::limit).limit; }

  /// Uploads what the tokens from `first` up to `end` need.
  void begin_burst(i64 first, i64 end) {
    first_ = first;
    std::vector<u64> keys;
    std::vector<std::int32_t> ids, positions;
    for (const sequence& each : live_) {
      keys.push_back(each.key);
      if (first > 0) ids.push_back(each.result->tokens.back());
    }
    // A token is chosen after reading the one before it.
    for (i64 token = first; token < end; ++token) {
      for (const sequence& each : live_)
        positions.push_back(static_cast<std::int32_t>(each.position + token - 1));
    }
    keys_ = upload(*head_place_, dtype::i64, {keys.size()}, keys.data());
    ids_ = upload(*model_->runs[0]->place, dtype::i32, {ids.size()}, ids.data());
    chosen_ = {allocate(*head_place_, dtype::i32, {positions.size()}),
               allocate(*head_place_, dtype::f32, {positions.size()})};
    for (const auto& run : model_->runs) contexts_.push_back(context_at(*run, positions, {}));
    if (options_->penalizes()) upload_history(end - first);
  }

  /// Queues the blocks that lead to this token, and sends their result to the head.
  void read_before(i64 token) {
    if (token == 0) return read_prompts();
    variable x = model_->embed(std::exchange(ids_, {}));
    for (std::size_t d = 0; d < caches_.size(); ++d) {
      const block_run& run = *model_->runs[d];
      sequence_context<erased_device> context = contexts_[d];
      context.lengths.assign(live_.size(), 1);
      for (auto* table : {&context.rotary, &context.window_rotary}) {
        if (table->has_value()) access::raw(*table) = part_for(token, access::of(*table).value);
      }
      x = through_caches(run, moved_to(*run.place, x.value), std::move(context), caches_[d]);
    }
    hidden_ = moved_to(*head_place_, x.value);
  }

  /// Queues the head and the sampler, and sends the tokens to the embedding.
  void choose(i64 token) {
    const array x = model_->final_norm(std::exchange(hidden_, {})).value;
    const array logits =
        allocate(*head_place_, dtype::f32, {x.extents[0], model_->head.extents()[0]});
    multiply_few_rows(logits, false, x, {&model_->head, 1}, nullptr);
    const sampled_arrays own{part_for(token, chosen_.tokens), part_for(token, chosen_.log_probs)};
    const float softcap = model_->family->config().logit_softcap;
    if (options_->penalizes()) {
      const bool may_stop = token >= options_->min_new_tokens;
      penalties_.bans = may_stop ? std::ssize(options_->banned) : penalties_.banned.extents[0];
      sample_penalized(own, logits, keys_, token, softcap, options_->sampling, penalties_);
    } else {
      sample_into(own, logits, keys_, token, softcap, options_->sampling);
    }
    ids_ = moved_to(*model_->runs[0]->place, own.tokens);
  }

  /// Waits for the burst.
  void end_burst() {
    const auto count = static_cast<std::size_t>(chosen_.tokens.elements());
    std::vector<std::int32_t> tokens(count);
    std::vector<float> log_probs(count);
    download(tokens.data(), chosen_.tokens);
    download(log_probs.data(), chosen_.log_probs);
    contexts_.clear();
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
      }
      if (!live_[row].ended())
        rows.push_back(static_cast<i64>(row));
      else if (!result.stopped)
        result.context_full =
            live_[row].limit < room_after(std::ssize(live_[row].prompt), *options_, 0);
    }
    if (std::erase_if(live_, [](const sequence& each) { return each.ended(); }) == 0) return;
    if (done()) caches_.clear();
    for (const cache_list& caches : caches_) {
      for (const auto& cache : caches) cache.keep(rows);
    }
  }

 private:
  struct sequence {
    completion* result;
    std::span<const std::int32_t> prompt;
    i64 position;  ///< of its first new token
    i64 limit;     ///< of its new tokens
    u64 key;

    bool ended() const { return result->stopped || std::ssize(result->tokens) == limit; }
  };

  /// Within the burst, the sampler adds its `tokens` on the device.
  void upload_history(i64 tokens) {
    prompt_list past;
    for (const sequence& each : live_) {
      auto& own = past.emplace_back(each.prompt.begin(), each.prompt.end());
      own.insert(own.end(), each.result->tokens.begin(), each.result->tokens.end());
    }
    penalties_.history = upload_runs(*head_place_, past, tokens);
    penalties_.end = widest(past);
  }

  static sequence_context<erased_device> context_at(const block_run& run,
                                                    const std::vector<std::int32_t>& positions,
                                                    any_tokens batch) {
    access::raw(batch.positions) =
        upload(*run.place, dtype::i32, {positions.size()}, positions.data());
    return run.context_for(batch);
  }

  /// A token's rows of an array that covers the burst.
  array part_for(i64 token, const array& all) const {
    return sliced(all, 0, (token - first_) * std::ssize(live_), std::ssize(live_));
  }

  void read_prompts() {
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
      variable x = model_->embed(batch);
      batch.ids = {};
      for (std::size_t d = 0; d < caches_.size(); ++d) {
        const block_run& run = *model_->runs[d];
        x = moved_to(*run.place, x.value);
        x = through_caches(run, std::move(x), context_at(run, host.positions, batch), caches_[d]);
      }
      device& last = x.value.place();
      if (!ends) ends = allocate(last, x.value.type, {std::ssize(prompts_), x.value.extents[1]});
      const array index = upload(last, dtype::i32, {last_tokens.size()}, last_tokens.data());
      assign(sliced(ends, 0, start, std::ssize(rows)), embed_variable(x, index, -1).value);
    }
    hidden_ = moved_to(*head_place_, ends);
  }

  const decoder_core* model_;
  const generation_options* options_;
  std::span<const token_row> prompts_;
  device* head_place_;
  std::vector<sequence> live_;
  std::vector<cache_list> caches_;  ///< of each device
  penalties penalties_;             ///< on the head's device, if the options have any

  // The burst.
  i64 first_ = 0;
  std::vector<sequence_context<erased_device>> contexts_;  ///< of each device, for all its tokens
  array keys_;
  sampled_arrays chosen_;
  array ids_;     ///< the latest tokens, on the first device
  array hidden_;  ///< on the head's device
};

}  // namespace berth::detail
