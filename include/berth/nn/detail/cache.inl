// The KV cache, and the bookkeeping that every kind of generation state shares.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/cpu/cache_attention.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/range.hpp>
#include <berth/nn/cache.hpp>

#include <map>
#include <numeric>

namespace berth::detail {

template <int...>  // as with BERTH_LAZY, for its virtual functions
class kv_cache final : public layer_state {
 public:
  explicit kv_cache(cache_plan plan) : plan_(std::move(plan)) {}

  /// Lays the cache out for keys like these, or checks that it was.
  void fit(const array& k, i64 window) {
    if (!slots_) lay_out(k, window);
    require(k.type == slots_.type && 2 * k.extents[1] == slots_.extents[0] &&
                k.extents[2] == slots_.extents[2] && window == window_,
            "attention: the cache has another type, window or shape of keys; each layer needs a "
            "cache of its own");
  }

  void prefill(i64 first_prompt, std::span<const i64> lengths, const attention_arrays& data) {
    launch(slots_.place(), cache_store_kernel{.k = data.k.read_rows(),
                                              .v = data.v.read_rows(),
                                              .cache = from_sequence(first_prompt * plan_.samples),
                                              .count = std::ssize(lengths),
                                              .spacing = plan_.samples,
                                              .kept = kept_of(std::ranges::max(lengths))});
  }

  /// Split-KV attention of each sequence's newest token.
  void step(const attention_arrays& data, const attention_rule& rule) {
    device& place = slots_.place();
    const i64 count = data.q.extents[0], heads = data.q.extents[1], size = data.q.extents[2];
    const i64 key_heads = slots_.extents[0] / 2, planes = count * key_heads;
    const decoding_tuning& tuning = place.tuning().decoding;
    i64 longest = 0, keys = 0;
    for (const cached_sequence& each : sequences_) {
      longest = larger(longest, within_window(each.prompt + steps_ + 1));
      keys += within_window(each.prompt + steps_ + 1);
    }
    const i64 wanted = larger<i64>(tuning.units / larger<i64>(planes, 1), 1);
    const i64 span = larger(tuning.keys, round_up(divide_up(longest, wanted), 32));
    const i64 splits = divide_up(longest, span);
    // The scratch is the most that any step needs, so that a plan can measure it at the first.
    const i64 most_keys = within_window(std::ranges::max(plan_.prompts) + plan_.steps);
    const i64 rows =
        heads / key_heads * smaller(tuning.units, planes * divide_up(most_keys, tuning.keys));
    const array scratch = allocate(place, dtype::f32, {rows, size + 1});
    auto* mixtures = scratch.write().as<float>();
    float* log_sums = splits > 1 ? mixtures + rows * size : data.lse.write().as<float>();
    launch(place, cache_attention_kernel{.q = data.q.read_rows(),
                                         .k = data.k.read_rows(),
                                         .v = data.v.read_rows(),
                                         .out = data.out.write_rows(),
                                         .cache = from_sequence(0),
                                         .rule = rule,
                                         .count = count,
                                         .heads = heads,
                                         .step = steps_++,
                                         .splits = splits,
                                         .span = span,
                                         .keys = keys,
                                         .mixtures = mixtures,
                                         .log_sums = log_sums});
    if (splits <= 1) return;
    launch(place, merge_splits_kernel{mixtures,
                                      log_sums,
                                      data.out.write_rows(),
                                      heads,
                                      {count * heads, size, splits},
                                      data.lse.write().as<float>()});
  }

  void keep(const std::vector<i64>& sequences) override {
    std::vector<cached_sequence> kept;
    kept.reserve(sequences.size());
    for (const i64 row : sequences) kept.push_back(sequences_[static_cast<std::size_t>(row)]);
    sequences_ = std::move(kept);
    upload_table(slots_.place());
  }

  std::size_t bytes() const override { return slots_ ? slots_.bytes() + table_.bytes() : 0; }

  std::shared_ptr<layer_state> copied_to(device& place) const override {
    auto copy = std::make_shared<kv_cache>(*this);
    if (!slots_) return copy;
    copy->table_ = moved_to(place, table_);
    copy->slots_ =
        &place == &slots_.place() ? copied(slots_, slots_.type) : moved_to(place, slots_);
    return copy;
  }

 private:
  i64 within_window(i64 tokens) const { return window_ > 0 ? smaller(tokens, window_) : tokens; }

  /// The token after a prompt sees one prompt token fewer than the window.
  i64 kept_of(i64 prompt) const { return within_window(prompt + 1) - 1; }

  void lay_out(const array& k, i64 window) {
    window_ = window;
    sequences_.clear();
    i64 slots = 0, tokens = 0;
    for (const i64 length : plan_.prompts) {
      const bool shared = plan_.samples > 1;
      if (shared) slots += kept_of(length);
      cached_sequence own{tokens, length, slots - length, shared ? length : 0, 0, 0};
      own.own_count = within_window(length + plan_.steps - own.own_from);
      for (i64 sample = 0; sample < plan_.samples; ++sample, slots += own.own_count) {
        own.own_slot = slots;
        sequences_.push_back(own);
      }
      tokens += length;
    }
    upload_table(k.place());
    slots_ = allocate(k.place(), k.type, {2 * k.extents[1], slots, k.extents[2]});
  }

  void upload_table(device& place) {
    table_ = {};
    table_ =
        upload(place, dtype::u8, {sequences_.size() * sizeof(cached_sequence)}, sequences_.data());
  }

  cache_view from_sequence(i64 first) const {
    return {slots_.write(), slots_.extents[0] / 2, slots_.extents[1], slots_.extents[2],
            table_.read().as<cached_sequence>() + first};
  }

  cache_plan plan_;
  i64 window_ = 0, steps_ = 0;
  std::vector<cached_sequence> sequences_;  ///< the unfinished ones
  array table_;                             ///< the same on the device
  array slots_;
};

template <int...>  // as with BERTH_LAZY, for its virtual functions
class planned_state final : public block_state {
 public:
  planned_state(device& place, cache_plan plan) : place_(&place), plan_(std::move(plan)) {
    constexpr i64 most = std::numeric_limits<std::int32_t>::max();
    require(plan_.samples >= 1 && plan_.samples <= most && plan_.steps >= 0 && plan_.steps <= most,
            "cache_plan: a cache cannot hold ", plan_.samples, " samples of ", plan_.steps,
            " steps");
    sequences_ = std::ssize(plan_.prompts) * plan_.samples;
    require(sequences_ >= 1 && sequences_ <= most, "cache_plan: a cache cannot hold ",
            plan_.prompts.size(), " prompts with ", plan_.samples, " samples each");
    for (const i64 length : plan_.prompts) {
      require(length >= 1 && length <= most - plan_.steps, "cache_plan: a cache cannot hold ",
              plan_.steps, " steps after a prompt of ", length, " tokens");
    }
  }

  void advance(std::span<const i64> lengths, make_layer* make, const run_layer& run) override {
    require(!recording(),
            "generation_state: a cache records no gradient; use it under decoding or no_grad");
    const bool prefills = prefilled_ < plan_.prompts.size();
    prefills ? check_prefill(lengths) : check_step(lengths);
    if (!layer_) layer_ = make(plan_);
    run(*layer_, prefills ? std::optional(static_cast<i64>(prefilled_)) : std::nullopt);
    prefilled_ += prefills ? lengths.size() : 0;
    steps_ += prefills ? 0 : 1;
    ++calls_;
  }

  bool attend(const attention_arrays& data, std::span<const token_counts> sequences,
              const attention_rule& rule) override {
    const profiler_range range("attention");
    require(&data.k.place() == place_, "attention: the cache is on ", place_->name(),
            ", but the keys are on ", data.k.place().name());
    std::vector<i64> lengths(sequences.size());
    std::ranges::transform(sequences, lengths.begin(), &token_counts::keys);
    const i64 steps_before = steps_;
    advance(
        lengths,
        [](const cache_plan& plan) -> std::shared_ptr<layer_state> {
          return std::make_shared<kv_cache<>>(plan);
        },
        [&](layer_state& layer, std::optional<i64> first_prompt) {
          auto& cache = layer.as<kv_cache<>>();
          cache.fit(data.k, rule.window);
          first_prompt ? cache.prefill(*first_prompt, lengths, data) : cache.step(data, rule);
        });
    return steps_ > steps_before;
  }

  std::shared_ptr<block_state> part(std::size_t index) override {
    if (!parts_.contains(index)) parts_[index] = std::make_shared<planned_state>(*place_, plan_);
    return parts_[index];
  }

  void keep(const std::vector<i64>& sequences) override {
    for (const auto& [index, other] : parts_) other->keep(sequences);
    if (!layer_ && !parts_.empty()) return;
    require(prefilled_ == plan_.prompts.size(),
            "generation_state: keep comes after all prompts are prefilled");
    i64 previous = -1;
    for (const i64 row : sequences) {
      require(row > std::exchange(previous, row) && row < sequences_, "generation_state: keep has ",
              row, ", but takes rising rows below ", sequences_);
    }
    layer_->keep(sequences);
    sequences_ = std::ssize(sequences);
  }

  std::size_t bytes() const override {
    std::size_t sum = layer_ ? layer_->bytes() : 0;
    for (const auto& [index, other] : parts_) sum += other->bytes();
    return sum;
  }

  std::shared_ptr<block_state> copied_to(device& place) const override {
    auto copy = std::make_shared<planned_state>(*this);
    copy->place_ = &place;
    if (layer_) copy->layer_ = layer_->copied_to(place);
    for (auto& [index, other] : copy->parts_) other = other->copied_to(place);
    return copy;
  }

  i64 calls() const override {
    const i64 common = layer_ || parts_.empty() ? calls_ : parts_.begin()->second->calls();
    const auto agrees = [common](const auto& other) { return other.second->calls() == common; };
    return std::ranges::all_of(parts_, agrees) ? common : -1;
  }

 private:
  void check_prefill(std::span<const i64> lengths) const {
    require(!lengths.empty(), "generation_state: a prefill needs the lengths of its prompts");
    for (std::size_t prompt = prefilled_; const i64 length : lengths) {
      require(prompt < plan_.prompts.size() && length == plan_.prompts[prompt],
              "generation_state: the cache's plan has no prompt of ", length, " tokens at index ",
              prompt, "; give the prompts whole and in order, with their lengths");
      ++prompt;
    }
  }

  void check_step(std::span<const i64> lengths) const {
    const i64 tokens = std::reduce(lengths.begin(), lengths.end());
    require(tokens == sequences_, "generation_state: the cache has ", sequences_,
            " sequences, which take one token each, but there are ", tokens, " tokens");
    require(steps_ < plan_.steps, "generation_state: the cache is full; its plan has ", plan_.steps,
            " steps");
  }

  device* place_;
  cache_plan plan_;
  std::shared_ptr<layer_state> layer_;
  std::map<std::size_t, std::shared_ptr<block_state>> parts_;
  std::size_t prefilled_ = 0;  ///< prompts
  i64 sequences_ = 0, steps_ = 0, calls_ = 0;
};

BERTH_OUT_OF_LINE std::shared_ptr<block_state> make_block_state(device& place,
                                                                const cache_plan& plan) {
  return std::make_shared<planned_state<>>(place, plan);
}

}  // namespace berth::detail
