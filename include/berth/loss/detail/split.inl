// Forward and backward of the vocabulary-parallel losses.
#pragma once

#include <berth/detail/backend/kernels/rows.hpp>
#include <berth/detail/math/random.hpp>
#include <berth/loss/detail/fused_nodes.hpp>
#include <berth/loss/detail/given_logits.hpp>
#include <berth/loss/detail/split.hpp>
#include <berth/loss/detail/split_pass.hpp>

#include <numeric>

namespace berth::detail {

BERTH_OUT_OF_LINE vocabulary_split split_here(std::vector<i64> sizes) {
  const auto gather = [](const std::vector<array>& own) {
    const i64 count = own[0].elements();
    std::vector<array> all;
    for (const array& each : own) {
      all.push_back(allocate(each.place(), each.type, {std::ssize(own) * count}));
      for (std::size_t i = 0; i < own.size(); ++i)
        copy_into(sliced(all.back(), 0, static_cast<i64>(i) * count, count), own[i]);
    }
    return all;
  };
  return {std::move(sizes), 0, gather};
}

/// Checks that all ranks were given the same shard sizes, by comparing hashes. Does not wait.
BERTH_LAZY inline void check_sizes_of_ranks(const vocabulary_split& split, const loss_shard& own) {
  device& place = own.input.value.place();
  u64 hash = 0;
  for (const i64 size : split.sizes) hash = random_bits(hash, static_cast<u64>(size));
  const auto mine = static_cast<i64>(hash / 2);
  const array all = split.gather({filled(place, dtype::i64, {1}, mine)})[0];
  const array differences = map(formula::subtract, all, mine);
  launch(place, check_indices_kernel{.operation = own.settings.operation,
                                     .index = differences.read(),
                                     .count = differences.elements(),
                                     .available = 1,
                                     .faults = place.faults(),
                                     .what = problem::shards_differ});
}

BERTH_LAZY inline std::vector<shard_tokens> tokens_of_shards(
    const vocabulary_split& split, const std::vector<loss_shard>& shards) {
  const auto before = [&](std::size_t index) {
    return std::accumulate(split.sizes.data(), split.sizes.data() + index, i64{0});
  };
  if (shards.size() < split.sizes.size()) check_sizes_of_ranks(split, shards[0]);
  std::vector<shard_tokens> all;
  for (const loss_shard& each : shards) {
    const array& input = each.input.value;
    const loss_settings& settings = each.settings;
    each.head ? check_head(settings, input, each.head->extents)
              : check_given_logits(settings, input);
    const std::size_t index = split.first_here + all.size();
    const i64 classes = each.head ? each.head->extents[0] : input.extents[-1];
    require(classes == split.sizes[index], settings.operation, ": shard ", index, " has ", classes,
            " classes, but the sizes give it ", split.sizes[index]);
    all.emplace_back(loss_tokens(settings, input.extents, each.labels, before(split.sizes.size()),
                                 each.head.has_value(), classes),
                     input.place(), before(index), classes);
  }
  return all;
}

/// Returns each shard's logits as rows.
BERTH_LAZY inline std::vector<array> merge_given_logits(const vocabulary_split& split,
                                                        const std::vector<loss_shard>& shards,
                                                        const std::vector<shard_tokens>& tokens) {
  std::vector<array> rows, summaries;
  for (const loss_shard& each : shards) {
    rows.push_back(as_rows(each.input.value));
    summaries.push_back(tokens[summaries.size()].summary_of(rows.back(), 0));
  }
  summaries = split.gather(summaries);
  for (std::size_t i = 0; i < rows.size(); ++i)
    tokens[i].merge(summaries[i], 0, tokens[i].rows(), false);
  return rows;
}

BERTH_LAZY inline void differentiate_given_logits(const shard_tokens& tokens, const array& rows,
                                                  const loss_gradients& to) {
  if (tokens.classes() == 0) return;
  pass_over_logits(rows, to, [&](const gradient_buffer& gradient, const array& upstream) {
    tokens.differentiate(rows, 0, gradient, upstream);
  });
}

BERTH_LAZY inline std::vector<variable> split_given_logits(const vocabulary_split& split,
                                                           const std::vector<loss_shard>& shards,
                                                           std::vector<shard_tokens>& tokens) {
  std::vector<array> rows = merge_given_logits(split, shards, tokens);
  std::vector<variable> losses;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const loss_settings& settings = shards[i].settings;
    const array loss = tokens[i].finish(settings);
    losses.push_back(record(settings.operation, loss,
                            {shards[i].input.origin, settings.bias.origin},
                            [own = tokens[i], kept = saved(std::move(rows[i]))](
                                const array& upstream, gradient_sink& inputs) mutable {
                              array logits = kept.take();
                              loss_gradients to = gradients_over(logits, inputs.wants(1), upstream);
                              differentiate_given_logits(own, std::exchange(logits, {}), to);
                              if (inputs.wants(0))
                                add_scaled_gradient(inputs, 0, std::move(to.input.data), {});
                              add_scaled_gradient(inputs, 1, std::move(to.bias.data), {});
                            }));
  }
  return losses;
}

BERTH_LAZY inline bool all_take_epilogue(const std::vector<loss_shard>& shards,
                                         const std::vector<fused_operands>& operands) {
  return std::ranges::all_of(operands, [&](const fused_operands& each) {
    return shards_take_epilogue(shards[0].settings, *each.tokens, each.hidden);
  });
}

BERTH_LAZY inline std::vector<fused_operands> operands_of(const std::vector<loss_shard>& shards,
                                                          const std::vector<shard_tokens>& tokens) {
  std::vector<fused_operands> all;
  all.reserve(shards.size());
  for (const loss_shard& each : shards)
    all.push_back(
        {&tokens[all.size()], as_rows(each.input.value), as_rows(each.head->values()), {}});
  return all;
}

BERTH_LAZY inline std::vector<variable> split_fused(const vocabulary_split& split,
                                                    const std::vector<loss_shard>& shards,
                                                    std::vector<shard_tokens>& tokens) {
  std::vector<fused_operands> operands = operands_of(shards, tokens);
  const bool epilogue = all_take_epilogue(shards, operands);
  std::vector<std::optional<early_gradients>> early(shards.size());
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const loss_shard& own = shards[i];
    if (differentiates_early(own.input, *own.head, own.settings))
      operands[i].to =
          early[i].emplace(own.input, operands[i].hidden, *own.head, own.settings).buffers();
  }
  split_pass(shards[0].settings, operands, std::ranges::max(split.sizes), epilogue)
      .run(split.gather);

  std::vector<variable> losses;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const loss_settings& settings = shards[i].settings;
    const array loss = tokens[i].finish(settings);
    const auto again = [own = tokens[i], settings, epilogue](const array& x, const array& weight,
                                                             const loss_gradients& to) {
      split_pass(settings, {{&own, x, weight, to}}, larger<i64>(own.classes(), 1), epilogue)
          .run(nullptr);
    };
    losses.push_back(early[i] ? std::move(*early[i]).node_of(settings.operation, loss)
                              : recomputing_node(shards[i].input, operands[i].hidden,
                                                 *shards[i].head, settings, loss, again));
  }
  return losses;
}

BERTH_OUT_OF_LINE std::vector<variable> split_loss(const vocabulary_split& split,
                                                   const std::vector<loss_shard>& shards) {
  std::vector<shard_tokens> tokens = tokens_of_shards(split, shards);
  return shards[0].head ? split_fused(split, shards, tokens)
                        : split_given_logits(split, shards, tokens);
}

BERTH_OUT_OF_LINE std::vector<variable> split_log_probabilities(const vocabulary_split& split,
                                                                std::vector<loss_shard> shards) {
  const char* name = shards[0].settings.operation;
  for (loss_shard& each : shards) each.settings = for_log_probabilities(each.settings);
  std::vector<variable> losses = split_loss(split, shards);
  for (variable& each : losses) each = negated_losses(name, each);
  return losses;
}

BERTH_OUT_OF_LINE void split_loss_buffers(const vocabulary_split& split,
                                          const std::vector<loss_shard>& shards) {
  const recording_scope off(false);
  std::vector<shard_tokens> tokens = tokens_of_shards(split, shards);
  std::vector<loss_gradients> buffers;
  for (const loss_shard& each : shards) {
    require(each.head || !each.buffers.weight.data, each.settings.operation,
            ": only the fused loss has a d_weight");
    buffers.push_back(checked_buffers(each.settings, each.buffers, each.loss,
                                      each.input.value.extents,
                                      each.head ? each.head->extents : shape{}));
  }
  if (shards[0].head) {
    std::vector<fused_operands> operands = operands_of(shards, tokens);
    for (std::size_t i = 0; i < shards.size(); ++i) operands[i].to = buffers[i];
    split_pass(shards[0].settings, operands, std::ranges::max(split.sizes),
               all_take_epilogue(shards, operands))
        .run(split.gather);
  } else {
    const std::vector<array> rows = merge_given_logits(split, shards, tokens);
    for (std::size_t i = 0; i < shards.size(); ++i)
      differentiate_given_logits(tokens[i], rows[i], buffers[i]);
  }
  for (std::size_t i = 0; i < shards.size(); ++i)
    tokens[i].finish(shards[i].settings, {shards[i].loss, shards[i].buffers.input.accumulate});
}

}  // namespace berth::detail
