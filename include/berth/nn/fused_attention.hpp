// Attention by a library's fused kernels: cutting packed rows into few shapes, caching the kernels
// of those, and trusting the library only after it has agreed with the blocked path.
#pragma once

#include <berth/backend/attention.hpp>
#include <berth/backend/copy.hpp>
#include <berth/nn/blocked_attention.hpp>
#include <berth/tensor/create.hpp>

#include <bit>
#include <cstdio>
#include <map>
#include <numeric>

namespace berth::detail {

/// One forward pass, and what it leaves for the backward pass.
class fused_attention {
 public:
  /// Neighbouring rows that one launch takes.
  struct piece {
    attention_plan plan;
    i64 first = 0, tokens = 0;
    std::vector<i64> lengths{};
    attention_kernel* kernel = nullptr;
    attention_arrays kept{};
  };

  /// A kernel is compiled for each plan, so sizes are rounded up. The number of rows cannot be, as
  /// cuDNN before 9.25 takes no empty row; it is split into powers of two.
  static std::vector<piece> cut(const attention_kind& kind, std::vector<i64> lengths) {
    std::erase(lengths, 0);
    std::vector<piece> pieces;
    i64 first = 0;
    for (auto row = lengths.begin(); row != lengths.end();) {
      const auto other = [&](i64 length) { return !kind.ragged && length != *row; };
      const i64 rows =
          power_below(smaller<i64>(std::find_if(row, lengths.end(), other) - row, 256));
      const i64 longest = *std::max_element(row, row + rows);
      const i64 tokens = std::accumulate(row, row + rows, i64{0});
      const i64 length = kind.ragged ? power_above(longest) : padded_length(longest);
      pieces.push_back({{kind, rows, length, kind.ragged ? power_above(tokens) : rows * length},
                        first,
                        tokens,
                        {row, row + rows}});
      first += tokens;
      row += rows;
    }
    return pieces;
  }

  /// Whole tiles of 128, and at most four sizes between two powers of two.
  static i64 padded_length(i64 length) {
    return round_up(length, larger(tile, power_below(length) / 4));
  }

  /// Each piece has its kernel.
  explicit fused_attention(std::vector<piece> pieces) : pieces_(std::move(pieces)) {}

  array forward(const array& q, const array& k, const array& v) {
    array out = allocate_like(q);
    for (piece& at : pieces_) {
      at.kept.statistics = filled(q.place(), dtype::f32, {at.plan.tokens, q.extents[1]}, 0.0F);
      if (at.plan.kind.ragged) describe_rows(at, q.place());
      attention_arrays data = with_inputs(at, q, k, v);
      data.out = output(at, out);
      at.kernel->forward(data);
      unpad(at, out, data.out);
    }
    return out;
  }

  /// The gradients by q, k and v.
  std::array<array, 3> backward(const array& q, const array& k, const array& v, const array& out,
                                const array& gradient) const {
    std::array<array, 3> all{allocate_like(q), allocate_like(k), allocate_like(v)};
    for (const piece& at : pieces_) {
      attention_arrays data = with_inputs(at, q, k, v);
      data.out = input(at, out);
      data.d_out = input(at, gradient);
      const std::array own{&data.dq, &data.dk, &data.dv};
      for (std::size_t i = 0; i < 3; ++i) *own[i] = output(at, all[i]);
      at.kernel->backward(data);
      for (std::size_t i = 0; i < 3; ++i) unpad(at, all[i], *own[i]);
    }
    return all;
  }

 private:
  static constexpr i64 tile = 128;

  static i64 power_below(i64 n) { return static_cast<i64>(std::bit_floor(static_cast<u64>(n))); }
  static i64 power_above(i64 n) { return n <= tile ? tile : 2 * power_below(n - 1); }

  // Padding needs no mask: no real token sees a later one, and a padded one's gradient is 0.
  static bool is_padded(const piece& at) {
    return !at.plan.kind.ragged && at.tokens != at.plan.tokens;
  }

  /// The real tokens of `x`, which is the piece's own, as [rows, length, heads, d].
  static array real_part(const piece& at, const array& x) {
    const shape rows{at.plan.rows, x.extents[0] / at.plan.rows, x.extents[1], x.extents[2]};
    return sliced(reshaped(x, rows), 1, 0, at.lengths[0]);
  }

  static array output(const piece& at, const array& all) {
    if (!is_padded(at)) return sliced(all, 0, at.first, at.tokens);
    return allocate(all.place(), all.type, {at.plan.tokens, all.extents[1], all.extents[2]});
  }

  static array input(const piece& at, const array& all) {
    const array own = sliced(all, 0, at.first, at.tokens);
    if (!is_padded(at)) {
      const bool aligned = reinterpret_cast<std::uintptr_t>(own.read().data) % 16 == 0;
      return aligned ? as_dense(own) : copied(own, own.type);
    }
    array wide = output(at, all);
    map_into(wide, formula::copy, 0.0F);
    assign(real_part(at, wide), real_part(at, own));
    return wide;
  }

  static void unpad(const piece& at, const array& all, const array& own) {
    if (is_padded(at))
      assign(real_part(at, sliced(all, 0, at.first, at.tokens)), real_part(at, own));
  }

  static attention_arrays with_inputs(const piece& at, const array& q, const array& k,
                                      const array& v) {
    attention_arrays data = at.kept;
    data.q = input(at, q);
    data.k = input(at, k);
    data.v = input(at, v);
    return data;
  }

  static void describe_rows(piece& at, device& place) {
    const attention_kind& kind = at.plan.kind;
    const i64 rows = at.plan.rows;
    const i64 room = round_up(rows + 1, 2);
    std::vector<i64> starts;
    for (const i64 step :
         {kind.heads * kind.head_size, kind.key_heads * kind.head_size, kind.heads}) {
      starts.push_back(0);
      for (const i64 length : at.lengths) starts.push_back(starts.back() + length * step);
      if (room > rows + 1) starts.push_back(0);
    }
    const array all = upload(place, dtype::i64, {3 * room}, starts.data());
    at.kept.query_starts = sliced(all, 0, 0, rows + 1);
    at.kept.key_starts = sliced(all, 0, room, rows + 1);
    at.kept.statistic_starts = sliced(all, 0, 2 * room, rows + 1);
    std::vector<std::int32_t> lengths;
    lengths.reserve(at.lengths.size());
    for (const i64 length : at.lengths) lengths.push_back(static_cast<std::int32_t>(length));
    at.kept.lengths = upload(place, dtype::i32, {rows}, lengths.data());
  }

  std::vector<piece> pieces_;
};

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
