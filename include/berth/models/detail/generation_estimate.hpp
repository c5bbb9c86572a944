// The estimate of generation's memory and time. A family's parts are measured in dry runs, and the
// embedding lookup and the head are calculated. Tests compare the sum with real peaks.
#pragma once

#include <berth/models/detail/part_sizes.hpp>
#include <berth/models/detail/sequence_group.hpp>

namespace berth::detail {

class generation_estimate : part_sizes {
 public:
  /// `model` is resolved, and `prompts` has the lengths of all.
  BERTH_LAZY generation_estimate(const model_weights& weights, decoder_options model,
                                 const generation_options& options, dtype type, device_kind kind,
                                 i64 devices, std::vector<i64> prompts)
      : part_sizes(weights, std::move(model), type),
        kind_(kind),
        tuning_(backend_of(kind).tuning.decoding),
        burst_(smaller(options.new_tokens, longest_burst)) {
    std::sort(prompts.begin(), prompts.end(), std::greater<>());
    const auto longest = [&](i64 count) {
      return std::vector(prompts.begin(), prompts.begin() + smaller(count, std::ssize(prompts)));
    };
    const i64 own = prompts_per_group(options);
    all_ = {longest(own * devices), options.samples, larger<i64>(options.new_tokens - 1, 0)};
    // Two steps are measured.
    group_ = {longest(own), options.samples, larger<i64>(all_.steps, 2)};
    rows_ = std::ssize(group_.prompts) * options.samples;
    tokens_ = smaller(sum_of(group_.prompts), larger(prompts[0], tuning_.prompt_tokens));
    longest_ = prompts[0];
    const i64 original = config_.rope.original_context;
    if (prompts.back() <= original && prompts[0] + options.new_tokens > original + 1) {
      longest_ = larger(longest_, original + 1);  // LongRoPE prefills such a sequence again
      tokens_ = larger(tokens_, longest_);
    }
    if (options.penalizes()) {
      const prompt_list runs = banned_sequences(options, ends_.extents[0]);
      const i64 history = rows_ * (prompts[0] + options.new_tokens);
      penalties_ =
          devices * (history + std::ssize(runs) * widest(runs)) + rows_ * (ends_.extents[0] + 1);
    }
  }

  /// A token's time is that of reading the weights.
  BERTH_LAZY model_cost model(i64 image_tokens, i64 largest_image) {
    model_cost out{.embedding = embedding(), .head = head(), .tied = ends_.tied};
    if (family_->hooks().embedding) out.embedding += own_embedding();
    if (family_->hooks().final_norm) out.head += own_final_norm();
    for (i64 index = 0; index < config_.blocks; ++index) out.blocks.push_back(block(index));
    out.each_device = {.weights = small_tensors(), .cache = beside_the_cache()};
    if (config_.images)
      out.tower = tower(smaller(tokens_, image_tokens * std::ssize(group_.prompts)), largest_image);
    if (image_tokens > 0) out.each_device.scratch = size(4 * tokens_ * (6 + config_.head_size));
    return out;
  }

 private:
  static i64 sum_of(const std::vector<i64>& lengths) {
    return std::accumulate(lengths.begin(), lengths.end(), i64{0});
  }

  /// Every group's rotary tables for a burst and its activations, and the same for a prefill.
  std::size_t beside_the_cache() const {
    const i64 rows = std::ssize(all_.prompts) * all_.samples;
    const i64 tokens = burst_ * rows + tokens_;
    return size(4 * (rotary_width() + long_rotary_width() + 4) * tokens + 16 * rows) +
           elements(2 * (rows + tokens_) * config_.hidden) +
           size(2 * (rows + tokens_)) * most_passed_;
  }

  /// The memory of the family's own embedding or final norm, which `make` loads and `call` runs.
  template <class Make, class Call>
  part_cost own_end(i64 tokens, const Make& make, const Call& call) const {
    const auto dry = dry_run_on(kind_, longest_);
    part_cost out;
    const auto part = load(*dry, out, make).first;
    const decoding fast;
    const scoped_value adapted(pass_context::current().adapters, true);
    dry->reset_peak();
    // Few rows take another path, which may need more than many rows do.
    for (const i64 count : {smaller(tokens, few_rows()), tokens})
      call(part, allocate(*dry, type_, {count, config_.hidden}), batch_on(*dry, {count}));
    out.cache = pass_context::current().decoding->bytes();
    out.scratch = std::max(out.scratch, dry->memory().peak - out.weights);
    return out;
  }

  part_cost own_embedding() {
    return own_end(
        larger(tokens_, rows_),
        [&](layer_source& source) { return family_->make_embedding(source); },
        [&](const embedding_function& part, const variable& x, const any_tokens& batch) {
          note_passed(part(x, batch));
        });
  }

  part_cost own_final_norm() const {
    return own_end(
        rows_, [&](layer_source& source) { return family_->make_final_norm(source); },
        [](const norm_function& part, const variable& x, const any_tokens&) { part(x); });
  }

  void note_passed(const activations& outputs) {
    passed_ = passed_in(outputs);
    most_passed_ = std::max(most_passed_, bytes_per_token(passed_));
  }

  i64 few_rows() const { return larger(tuning_.plain_rows, tuning_.quantized_rows); }

  BERTH_LAZY part_cost block(i64 index) {
    const auto dry = dry_run_on(kind_, longest_);
    device& place = *dry;
    part_cost out;
    const auto run = load_block(place, out, index);
    out.time = static_cast<double>(out.weights);
    const erased_device_scope scope(place);
    const decoding fast;
    const scoped_value adapted(pass_context::current().adapters, true);
    // The scratch memory of a pass over sequences of these lengths, beyond its input.
    const auto scratch_of = [&, inputs = passed_](std::vector<i64> lengths,
                                                  const cache_list& caches) {
      const i64 tokens = sum_of(lengths);
      const any_tokens batch = batch_on(place, std::move(lengths));
      block_context context = run->shared_context(batch, {});
      activations x = inputs_on(place, inputs, tokens);
      x[0] = allocate(place, type_, {tokens, config_.hidden});
      const std::size_t idle = place.memory().in_use;
      place.reset_peak();
      context.own = family_->make_context(batch);
      note_passed(caches.empty() ? run->block(0, x, context)
                                 : through_caches(*run, x, context, caches));
      return place.memory().peak - idle;
    };
    const auto filled = [&](const cache_plan& plan) {
      cache_list caches{key_value_cache<erased_device>(plan)};
      scratch_of(plan.prompts, caches);
      return caches;
    };
    const auto ones = [](i64 count) {
      return std::vector<i64>(static_cast<std::size_t>(count), 1);
    };

    out.cache = filled(all_)[0].bytes();
    const cache_list own = filled(group_);
    const i64 few = few_rows();
    out.scratch = std::max({out.scratch, scratch_of({tokens_}, {}),
                            scratch_of({smaller(tokens_, few)}, {}), scratch_of(ones(rows_), own)});
    std::vector<i64> kept = ones(smaller(rows_, few));
    std::iota(kept.begin(), kept.end(), 0);
    own[0].keep(kept);
    out.scratch = std::max(out.scratch, scratch_of(ones(std::ssize(kept)), own));
    out.cache += pass_context::current().decoding->bytes();
    return out;
  }

  /// The tower runs only during prefill, so it adds nothing to the time per token.
  BERTH_LAZY part_cost tower(i64 tokens, i64 largest) const {
    const auto dry = dry_run_on(kind_, std::nullopt);
    device& place = *dry;
    part_cost out;
    const tower_run run = load_tower(place, out);
    if (tokens == 0) return out;
    const decoding fast;
    const scoped_value adapted(pass_context::current().adapters, true);
    const any_tokens batch = images_on(place, tokens, largest);
    for (int pass = 0; pass < 2; ++pass) run(batch);  // the first finds the longest sequence
    out.cache = pass_context::current().decoding->bytes();
    out.scratch = std::max({out.scratch, place.memory().peak - out.weights - out.cache,
                            elements(5 * tokens_ * config_.hidden) + size(4 * tokens_)});
    return out;
  }

  BERTH_LAZY part_cost embedding() const {
    part_cost out = end_matrix(ends_.embedding, false);
    out.scratch += elements(2 * larger(tokens_, rows_) * config_.hidden);
    return out;
  }

  BERTH_LAZY part_cost head() const {
    part_cost out = plain(config_.hidden, false);
    if (!ends_.tied) out += end_matrix(ends_.head, false);
    out.time = static_cast<double>(ends_.tied ? elements(ends_.extents.elements()) : out.weights);
    // The logits, and the normed states in their own type and as floats.
    out.scratch += size(4 * rows_ * (ends_.extents[0] + config_.hidden + 1)) +
                   elements((config_.logit_scale == 1 ? 1 : 2) * rows_ * config_.hidden);
    out.cache += size(4 * penalties_);
    return out;
  }

  device_kind kind_;
  decoding_tuning tuning_;
  i64 burst_;
  cache_plan all_, group_;       ///< of the longest prompts that all groups, and one, can have
  i64 rows_ = 0;                 ///< the sequences of a group
  i64 tokens_ = 0;               ///< of a prefill
  i64 longest_ = 0;              ///< sequence of a prefill
  passed_tensors passed_;        ///< the outputs of the latest part
  std::size_t most_passed_ = 0;  ///< bytes per token
  i64 penalties_ = 0;  ///< the elements of all groups' histories and bans, and of one's scores
};

}  // namespace berth::detail
