// Caches a library's attention kernels, and trusts them only after a trial against the blocked
// path.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/nn/detail/blocked_attention.hpp>
#include <berth/nn/detail/fused_attention.hpp>
#include <berth/tensor/create.hpp>

#include <cstdio>
#include <map>

namespace berth::detail {

/// A library on one device, with the kernels that it has built and the kinds that it has passed.
class attention_engine {
 public:
  BERTH_LAZY attention_engine(device& place, std::unique_ptr<attention_library> library)
      : place_(&place), library_(std::move(library)) {}

  /// The back end's library on `place`, or null.
  BERTH_SHARED static attention_engine* of(device& place) {
    const auto open = place.backend().open_attention;
    if (open == nullptr) return nullptr;
    static immortal<std::pair<std::mutex, std::map<device*, attention_engine>>> all;
    auto& [mutex, engines] = all.value;
    const std::scoped_lock lock(mutex);
    if (!engines.contains(&place)) engines.try_emplace(&place, place, open(place));
    attention_engine& engine = engines.at(&place);
    return engine.library_ ? &engine : nullptr;
  }

  /// For the q, k, v and out of `data`, or null if the blocked path has to do it. The backward
  /// pass is built and tried only if this thread records a graph. The first use of a kind waits for
  /// the device, as does its first recorded use.
  BERTH_LAZY std::shared_ptr<attention_kernel> prepare(const attention_arrays& data,
                                                       sequence_lengths sequences,
                                                       const attention_rule& rule) {
    const std::scoped_lock lock(mutex_);
    std::erase(sequences, token_counts{});
    // A library need not take a query that sees no key, or a sequence without queries.
    const bool ordered = rule.causal || rule.window > 0;
    if (std::ranges::any_of(sequences, [ordered](token_counts sequence) {
          return sequence.queries == 0 || sequence.keys < (ordered ? sequence.queries : 1);
        })) {
      return nullptr;
    }
    for (const attention_kind& kind : kinds_for(data, sequences, rule)) {
      if (!library_->takes(kind) || !trusts(kind, recording(), bool{data.lse})) continue;
      if (auto found =
              with_kernels(kind, sequences, recording(), pass_context::current().attention))
        return found;
    }
    return nullptr;
  }

  /// Why attention first fell back from the library, or empty.
  const std::string& warning() const { return warning_; }

 private:
  using named_arrays = std::vector<std::pair<const char*, array>>;

  struct built_plan {
    std::unique_ptr<attention_kernel> kernel;  ///< null if the forward pass could not be built
    bool tried_forward = false, tried_backward = false, has_backward = false;
  };

  /// The ways to do it, from the one with the fewest copies.
  BERTH_LAZY static std::vector<attention_kind> kinds_for(const attention_arrays& data,
                                                          const sequence_lengths& sequences,
                                                          const attention_rule& rule) {
    const i64 size = data.q.extents[2];
    const i64 queries = data.q.extents[1] * size;
    const bool whole = fused_attention<>::are_whole(sequences);
    const bool crossed = std::ranges::any_of(
        sequences, [](token_counts sequence) { return sequence.keys != sequence.queries; });
    // In causal sequences with a key for each query, padding needs no mask: no real token sees a
    // later one, and a padded one's gradient is 0.
    const attention_kind dense{.type = data.q.type,
                               .heads = data.q.extents[1],
                               .key_heads = data.k.extents[1],
                               .head_size = size,
                               .rule = rule,
                               .crossed = crossed,
                               .masked = !whole && (crossed || !rule.causal),
                               .strides = {queries, data.k.extents[1] * size, queries}};
    attention_kind copied = dense;
    copied.ragged = copied.masked = !whole;
    copied.one_tile = copied.ragged && longest_of(sequences).queries <= attention_tile;
    attention_kind in_place = copied;
    // cuDNN's ragged workspace has dk and dv for every query head, at the keys' own stride. Keys
    // that lie beside the queries would multiply its size, and they are small enough to copy.
    in_place.strides = {data.q.strides[0], copied.ragged ? dense.strides.key : data.k.strides[0],
                        data.out.strides[0]};
    const auto [query, key, result] = in_place.strides;
    if ((query | key | result) % 8 != 0) return {copied, dense};
    return {in_place, copied, dense};
  }

  BERTH_LAZY bool trusts(const attention_kind& kind, bool backward, bool lse) {
    if (const auto known = trusted_.find({kind, backward, lse}); known != trusted_.end())
      return known->second;
    const bool passed = passes(kind, backward, lse);
    if (passed) trusted_.try_emplace({kind, false, lse}, true);
    return trusted_[{kind, backward, lse}] = passed;
  }

  /// Null if the library cannot build it, which is tried once for each pass.
  BERTH_LAZY attention_kernel* kernel_for(const attention_plan& plan, bool backward) {
    built_plan& built = plans_[plan];
    try {
      if (!std::exchange(built.tried_forward, true)) built.kernel = library_->build(plan);
      if (backward && built.kernel && !std::exchange(built.tried_backward, true)) {
        built.kernel->build_backward();
        built.has_backward = true;
      }
    } catch (const device_error& error) {
      warn(plan.kind, error.what());
    }
    return !backward || built.has_backward ? built.kernel.get() : nullptr;
  }

  BERTH_LAZY std::shared_ptr<attention_kernel> with_kernels(const attention_kind& kind,
                                                            const sequence_lengths& sequences,
                                                            bool backward,
                                                            attention_bounds bounds) {
    const auto pass = std::make_shared<fused_attention<>>(*place_, kind, sequences, bounds);
    const bool found =
        pass->find_kernels([&](const attention_plan& plan) { return kernel_for(plan, backward); });
    return found ? pass : nullptr;
  }

  /// Runs the same random problem in every call. Returns out, any log-sum-exp, and after a backward
  /// pass dq, dk and dv, each with its name.
  BERTH_LAZY named_arrays try_out(attention_kernel& pass, const attention_kind& kind,
                                  token_counts tokens, dtype type, bool backward, bool lse) const {
    u64 seed = 0;
    const auto random = [&](i64 count, i64 heads, float width = 1) {
      const shape extents{count, heads, kind.head_size};
      return as_type(random_array(*place_, kind.type, extents, ++seed, /*normal=*/true, 0, width),
                     type);
    };
    const auto by_query = [&] { return random(tokens.queries, kind.heads); };
    const auto by_key = [&] { return random(tokens.keys, kind.key_heads); };
    // Scores of about 1 or less, whatever the scale.
    const float deviation =
        std::abs(kind.rule.scale) * std::sqrt(static_cast<float>(kind.head_size));
    attention_arrays data{.q = random(tokens.queries, kind.heads, 1 / larger(deviation, 1.0F)),
                          .k = by_key(),
                          .v = by_key(),
                          .out = by_query(),
                          .d_out = by_query(),
                          .dq = by_query(),
                          .dk = by_key(),
                          .dv = by_key()};
    if (lse) {
      data.lse = allocate(*place_, dtype::f32, {tokens.queries, kind.heads});
      data.d_lse =
          random_array(*place_, dtype::f32, data.lse.extents, ++seed, /*normal=*/true, 0, 1);
    }
    pass.forward(data);
    named_arrays results{{"result", data.out}};
    if (lse) results.emplace_back("log-sum-exp", data.lse);
    if (!backward) return results;
    pass.backward(data);
    results.insert(
        results.end(),
        {{"gradient of q", data.dq}, {"gradient of k", data.dk}, {"gradient of v", data.dv}});
    return results;
  }

  /// Compares the library's results with the blocked path's in float, on a small random problem.
  BERTH_LAZY bool passes(attention_kind kind, bool backward, bool lse) {
    if (kind.rule.window > 0)
      kind.rule.window = 100;  // so that it hides keys of these short sequences
    std::vector<i64> lengths{256, 256};
    if (kind.masked) lengths = {kind.one_tile ? 30 : 130, 1, 77, kind.one_tile ? 128 : 192};
    sequence_lengths sequences;
    for (const i64 length : lengths)
      sequences.push_back({length, length + (!kind.crossed ? 0 : (kind.masked ? 45 : 128))});
    const token_counts tokens = sum_of(sequences);
    const auto fused = with_kernels(kind, sequences, backward, {});
    if (!fused) return false;
    named_arrays got;
    try {
      got = try_out(*fused, kind, tokens, kind.type, backward, lse);
    } catch (const device_error& error) {
      warn(kind, error.what());
      return false;
    }
    blocked_attention<> blocked(*place_, sequences, kind.rule);
    const auto want = try_out(blocked, kind, tokens, dtype::f32, backward, lse);
    for (std::size_t i = 0; i < want.size(); ++i) {
      const double error = distance(as_type(got[i].second, dtype::f32), want[i].second);
      if (error < (got[i].second.type == dtype::bf16 ? 2e-2 : 4e-3)) continue;
      warn(kind, text("in a trial its ", want[i].first, " had a relative error of ", error));
      return false;
    }
    return true;
  }

  /// |got - want| / |want|. Waits.
  BERTH_LAZY static double distance(const array& got, const array& want) {
    std::vector<float> a(static_cast<std::size_t>(want.elements()));
    std::vector<float> b(a.size());
    download(a.data(), got);
    download(b.data(), want);
    double difference = 0;
    double norm = 0;
    for (std::size_t i = 0; i < a.size(); ++i) {
      difference += static_cast<double>((a[i] - b[i]) * (a[i] - b[i]));
      norm += static_cast<double>(b[i] * b[i]);
    }
    return std::sqrt(difference / norm);
  }

  void warn(const attention_kind& kind, const std::string& why) {
    if (!warning_.empty()) return;
    warning_ = text("attention takes a slower path on ", place_->name(), " than ", library_->name(),
                    "'s for ", kind.ragged ? "uneven sequences of " : "", kind.heads, " heads of ",
                    kind.head_size, ": ", why);
    std::fprintf(stderr, "berth: %s\n", warning_.c_str());
  }

  device* place_;
  std::unique_ptr<attention_library> library_;
  std::mutex mutex_;
  /// With and without backward, and with and without the log-sum-exp.
  std::map<std::tuple<attention_kind, bool, bool>, bool> trusted_;
  std::map<attention_plan, built_plan> plans_;
  std::string warning_;
};

}  // namespace berth::detail
