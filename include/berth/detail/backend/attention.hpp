// A library of fused attention, as plain C++ sees it. detail/backend/cuda/cudnn.cuh registers one.
#pragma once

#include <berth/detail/backend/array.hpp>
#include <berth/detail/math/attention.hpp>

#include <compare>

namespace berth::detail {

/// All start at a multiple of 16 bytes when a library gets them.
struct attention_arrays {
  array q{}, k{}, v{}, out{};  ///< [queries or keys, heads or KV heads, head size]
  array statistics{};          ///< float [plan's queries, heads], the log-sum-exp for backward
  array lse{}, d_lse{};        ///< optional, and not for a library: dense float [queries, heads]
  array d_out{}, dq{}, dk{}, dv{};
  array query_lengths{}, key_lengths{};  ///< if masked: int32 [sequences]
  /// If ragged: int64 [sequences + 1], the element at which each sequence starts and the last one
  /// ends.
  array query_starts{}, key_starts{}, result_starts{}, statistic_starts{};
  /// Optional, and only for the blocked path: [sequences, heads, queries, keys], with dense keys.
  /// The gradient is dense float, and starts as zeros.
  array bias{}, d_bias{};

  using member = array attention_arrays::*;

  static bool is_by_key(member which) {
    using all = attention_arrays;
    return which == &all::k || which == &all::v || which == &all::dk || which == &all::dv;
  }
};

/// The elements from one token to the next. A token's heads are dense, and a gradient is laid out
/// as its array is.
struct token_strides {
  i64 query = 0, key = 0, result = 0;  ///< of q; of k and v; of out

  i64 of(attention_arrays::member which) const {
    using all = attention_arrays;
    if (all::is_by_key(which)) return key;
    return which == &all::q || which == &all::dq ? query : result;
  }

  auto operator<=>(const token_strides&) const = default;
};

/// The tokens that a library's kernel takes at a time.
inline constexpr i64 attention_tile = 128;

/// What a library either takes or does not, whatever the lengths.
struct attention_kind {
  dtype type = dtype::bf16;
  i64 heads = 0, key_heads = 0, head_size = 0;
  attention_rule rule{};
  bool crossed = false;   ///< a sequence's keys need not be as many as its queries
  bool masked = false;    ///< each sequence's lengths are given, and may be less than the plan's
  bool ragged = false;    ///< masked, and the sequences lie end to end
  bool one_tile = false;  ///< if ragged: no sequence has more queries than a tile
  token_strides strides{};

  auto operator<=>(const attention_kind&) const = default;
};

/// What a kernel is built for. No sequence is empty, and no causal one has fewer keys than queries.
struct attention_plan {
  attention_kind kind;
  i64 sequences = 0;
  token_counts length, all;  ///< of a sequence and of all sequences; if ragged, upper bounds

  auto operator<=>(const attention_plan&) const = default;
};

/// Both passes are queued on the compute stream. A library's statistics lie token by token if the
/// plan is ragged, and otherwise as [sequences, heads, queries].
class attention_kernel {
 public:
  virtual ~attention_kernel() = default;
  virtual void forward(const attention_arrays& data) = 0;
  virtual void backward(const attention_arrays& data) = 0;
  /// A library's kernel gets this once, before its first `backward`. Throws as `build` does.
  virtual void build_backward() {}
  /// Whether `backward` reads `out`.
  virtual bool needs_result() const { return true; }
};

/// A library on one device.
class attention_library {
 public:
  virtual ~attention_library() = default;
  virtual std::string name() const = 0;
  virtual bool takes(const attention_kind& kind) const = 0;
  /// Builds the forward pass. Throws a `device_error` with the reason if it cannot.
  virtual std::unique_ptr<attention_kernel> build(const attention_plan& plan) = 0;
};

}  // namespace berth::detail
