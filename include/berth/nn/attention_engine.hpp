// Caches a library's attention kernels, and trusts them only after a trial against the blocked
// path.
#pragma once

#include <berth/nn/blocked_attention.hpp>
#include <berth/nn/fused_attention.hpp>
#include <berth/tensor/create.hpp>

#include <cstdio>
#include <map>

namespace berth::detail {

/// A library on one device, with the kernels that it has built and the kinds that it has passed.
class attention_engine {
 public:
  attention_engine(device& place, std::unique_ptr<attention_library> library)
      : place_(&place), library_(std::move(library)) {}

  /// The program's library on `place`, or null.
  BERTH_SHARED static attention_engine* of(device& place) {
    if (open_attention_library() == nullptr) return nullptr;
    static immortal<std::pair<std::mutex, std::map<device*, attention_engine>>> all;
    auto& [mutex, engines] = all.value;
    const std::scoped_lock lock(mutex);
    if (!engines.contains(&place))
      engines.try_emplace(&place, place, open_attention_library()(place));
    attention_engine& engine = engines.at(&place);
    return engine.library_ ? &engine : nullptr;
  }

  /// Nothing if the blocked path has to do it. The first use of a kind waits for the device.
  std::optional<fused_attention> prepare(const array& q, const array& k,
                                         const std::vector<i64>& lengths) {
    const std::scoped_lock lock(mutex_);
    const bool whole = std::all_of(lengths.begin(), lengths.end(), [&](i64 length) {
      return length == lengths[0] && length == fused_attention::padded_length(length);
    });
    for (const bool ragged : {true, false}) {
      const attention_kind kind{q.type, q.extents[1], k.extents[1], q.extents[2], ragged};
      if ((ragged && whole) || !library_->takes(kind)) continue;
      if (!trusted_.contains(kind)) trusted_.emplace(kind, passes(kind));
      if (!trusted_.at(kind)) continue;
      if (auto found = with_kernels(kind, lengths)) return found;
    }
    return std::nullopt;
  }

  /// Why the library was first passed over, or empty.
  const std::string& warning() const { return warning_; }

 private:
  std::optional<fused_attention> with_kernels(const attention_kind& kind,
                                              const std::vector<i64>& lengths) {
    auto pieces = fused_attention::cut(kind, lengths);
    for (auto& piece : pieces) {
      try {
        if (!kernels_.contains(piece.plan))
          kernels_.emplace(piece.plan, library_->build(piece.plan));
      } catch (const device_error& error) {
        kernels_.emplace(piece.plan, nullptr);
        warn(kind, error.what());
      }
      piece.kernel = kernels_.at(piece.plan).get();
      if (piece.kernel == nullptr) return std::nullopt;
    }
    return fused_attention(std::move(pieces));
  }

  /// Compares both passes with the blocked path's in float, on a small random problem.
  bool passes(const attention_kind& kind) {
    const auto lengths =
        kind.ragged ? std::vector<i64>{130, 1, 77, 192} : std::vector<i64>{200, 200};
    auto fused = with_kernels(kind, lengths);
    if (!fused) return false;
    u64 seed = 0;
    const auto random = [&](i64 heads) {
      return random_array(*place_, kind.type, {400, heads, kind.head_size}, ++seed, true, 0, 1);
    };
    const array q = random(kind.heads);
    const array k = random(kind.key_heads);
    const array v = random(kind.key_heads);
    const array dy = random(kind.heads);
    std::array<array, 4> got;
    try {
      got[3] = fused->forward(q, k, v);
      std::ranges::move(fused->backward(q, k, v, got[3], dy), got.begin());
    } catch (const device_error& error) {
      warn(kind, error.what());
      return false;
    }
    const auto wide = [](const array& x) { return copied(x, dtype::f32); };
    const blocked_attention blocked(wide(q), wide(k), wide(v), lengths);
    std::array<array, 4> want;
    want[3] = blocked.forward();
    std::ranges::move(blocked.backward(wide(dy)), want.begin());
    const char* names[] = {"gradient of q", "gradient of k", "gradient of v", "result"};
    for (const std::size_t i : {3U, 0U, 1U, 2U}) {
      const double error = distance(wide(got[i]), want[i]);
      if (error < (kind.type == dtype::bf16 ? 2e-2 : 4e-3)) continue;
      warn(kind, text("in a trial its ", names[i], " had a relative error of ", error));
      return false;
    }
    return true;
  }

  /// |got - want| / |want|. Waits.
  static double distance(const array& got, const array& want) {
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
    warning_ = text("causal_attention takes a slower path on ", place_->name(), " than ",
                    library_->name(), "'s for ", kind.ragged ? "uneven rows of " : "", kind.heads,
                    " heads of ", kind.head_size, ": ", why);
    std::fprintf(stderr, "berth: %s\n", warning_.c_str());
  }

  device* place_;
  std::unique_ptr<attention_library> library_;
  std::mutex mutex_;
  std::map<attention_kind, bool> trusted_;
  std::map<attention_plan, std::unique_ptr<attention_kernel>> kernels_;  ///< null if it failed
  std::string warning_;
};

}  // namespace berth::detail
