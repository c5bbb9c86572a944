// Laying out a cache, filling it, and attending to it.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/cpu/cache_attention.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/range.hpp>
#include <berth/nn/cache.hpp>

namespace berth::detail {

class slot_cache final : public attention_cache {
 public:
  slot_cache(device& place, cache_plan plan) : place_(&place), plan_(std::move(plan)) {
    constexpr i64 most = std::numeric_limits<std::int32_t>::max();
    require(plan_.samples >= 1 && plan_.samples <= most && plan_.steps >= 0 && plan_.steps <= most,
            "key_value_cache: it cannot hold ", plan_.samples, " samples of ", plan_.steps,
            " steps");
    require(!plan_.prompts.empty() && std::ssize(plan_.prompts) * plan_.samples <= most,
            "key_value_cache: it cannot hold ", plan_.prompts.size(), " prompts with ",
            plan_.samples, " samples each");
    for (const i64 length : plan_.prompts) {
      require(length >= 1 && length <= most - plan_.steps, "key_value_cache: it cannot hold ",
              plan_.steps, " steps after a prompt of ", length, " tokens");
    }
  }

  bool take(const attention_arrays& data, std::span<const token_counts> rows,
            const attention_rule& rule) override {
    require(!recording(),
            "attention: a cache records no gradient; use it under decoding or no_grad");
    const shape& k = data.k.extents;
    if (!slots_) lay_out(data.k, rule.window);
    require(data.k.type == slots_.type && 2 * k[1] == slots_.extents[0] &&
                k[2] == slots_.extents[2] && rule.window == window_,
            "attention: the cache has another type, window or shape of keys; each layer needs a "
            "cache of its own");
    const profiler_range range("attention");
    const bool prompts = stored_prompts_ < plan_.prompts.size();
    if (prompts)
      store_prompts(data, rows);
    else
      take_step(data, rule);
    ++calls_;
    return !prompts;
  }

  void keep(std::span<const i64> sequences) override {
    require(stored_prompts_ == plan_.prompts.size(),
            "key_value_cache: keep comes after all prompts are stored");
    std::vector<cached_sequence> kept;
    i64 previous = -1;
    for (const i64 row : sequences) {
      require(row > std::exchange(previous, row) && row < std::ssize(sequences_),
              "key_value_cache: keep has ", row, ", but takes rising rows below ",
              sequences_.size());
      kept.push_back(sequences_[static_cast<std::size_t>(row)]);
    }
    sequences_ = std::move(kept);
    upload_table();
  }

  std::shared_ptr<attention_cache> copied_to(device& place) const override {
    auto copy = std::make_shared<slot_cache>(*this);
    copy->place_ = &place;
    if (!slots_) return copy;
    copy->table_ = moved_to(place, table_);
    copy->slots_ = &place == place_ ? copied(slots_, slots_.type) : moved_to(place, slots_);
    return copy;
  }

  std::size_t bytes() const override { return slots_ ? slots_.bytes() + table_.bytes() : 0; }
  i64 calls() const override { return calls_; }

 private:
  i64 within_window(i64 tokens) const { return window_ > 0 ? smaller(tokens, window_) : tokens; }

  /// Of a prompt, the next token sees one fewer than the window.
  i64 kept_of(i64 prompt) const { return within_window(prompt + 1) - 1; }

  void lay_out(const array& k, i64 window) {
    window_ = window;
    std::vector<cached_sequence> all;
    i64 slots = 0, tokens = 0;
    for (const i64 length : plan_.prompts) {
      const bool shared = plan_.samples > 1;
      if (shared) slots += kept_of(length);
      cached_sequence own{tokens, length, slots - length, shared ? length : 0, 0, 0};
      own.own_count = within_window(length + plan_.steps - own.own_from);
      for (i64 sample = 0; sample < plan_.samples; ++sample, slots += own.own_count) {
        own.own_slot = slots;
        all.push_back(own);
      }
      tokens += length;
    }
    sequences_ = std::move(all);
    upload_table();
    slots_ = allocate(*place_, k.type, {2 * k.extents[1], slots, k.extents[2]});
  }

  void upload_table() {
    table_ = {};
    table_ = upload(*place_, dtype::u8, {sequences_.size() * sizeof(cached_sequence)},
                    sequences_.data());
  }

  cache_view from_sequence(i64 first, const view& slots) const {
    return {slots, slots_.extents[0] / 2, slots_.extents[1], slots_.extents[2],
            table_.read().as<cached_sequence>() + first};
  }

  void store_prompts(const attention_arrays& data, std::span<const token_counts> rows) {
    i64 longest = 0;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const std::size_t prompt = stored_prompts_ + i;
      require(prompt < plan_.prompts.size() && rows[i].keys == plan_.prompts[prompt],
              "attention: the cache's plan has no prompt of ", rows[i].keys, " tokens at index ",
              prompt, "; give the prompts whole and in order, with their lengths");
      longest = larger(longest, rows[i].keys);
    }
    const i64 first = static_cast<i64>(stored_prompts_) * plan_.samples;
    launch(*place_, cache_store_kernel{.k = data.k.read_rows(),
                                       .v = data.v.read_rows(),
                                       .cache = from_sequence(first, slots_.write()),
                                       .count = std::ssize(rows),
                                       .spacing = plan_.samples,
                                       .kept = kept_of(longest)});
    stored_prompts_ += rows.size();
  }

  void take_step(const attention_arrays& data, const attention_rule& rule) {
    const i64 count = data.q.extents[0], heads = data.q.extents[1], size = data.q.extents[2];
    require(count == std::ssize(sequences_), "attention: the cache has ", sequences_.size(),
            " sequences, which take one token each, but there are ", count, " tokens");
    require(steps_ < plan_.steps, "attention: the cache is full; its plan has ", plan_.steps,
            " steps");
    const i64 key_heads = slots_.extents[0] / 2, planes = count * key_heads;
    const decoding_tuning& tuning = place_->tuning().decoding;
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
    const array scratch = allocate(*place_, dtype::f32, {rows, size + 1});
    auto* mixtures = scratch.write().as<float>();
    float* log_sums = mixtures + rows * size;
    launch(*place_, cache_attention_kernel{.q = data.q.read_rows(),
                                           .k = data.k.read_rows(),
                                           .v = data.v.read_rows(),
                                           .out = data.out.write_rows(),
                                           .cache = from_sequence(0, slots_.write()),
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
    launch(*place_,
           merge_splits_kernel{
               mixtures, log_sums, data.out.write_rows(), heads, {count * heads, size, splits}});
  }

  device* place_;
  cache_plan plan_;
  i64 window_ = 0;
  std::vector<cached_sequence> sequences_;  ///< those that go on
  array table_;                             ///< the same on the device
  array slots_;
  std::size_t stored_prompts_ = 0;
  i64 steps_ = 0, calls_ = 0;
};

BERTH_OUT_OF_LINE std::shared_ptr<attention_cache> make_cache(device& place,
                                                              const cache_plan& plan) {
  return std::make_shared<slot_cache>(place, plan);
}

}  // namespace berth::detail
