// A library of fused causal attention, as plain C++ sees it. backend/cuda/cudnn.cuh registers one.
#pragma once

#include <berth/backend/array.hpp>

#include <compare>

namespace berth::detail {

/// All start at a multiple of 16 bytes when a library gets them.
struct attention_arrays {
  array q{}, k{}, v{}, out{};  ///< [tokens, heads or key heads, head size]
  array statistics{};          ///< float [plan's tokens, heads], which forward leaves for backward
  array d_out{}, dq{}, dk{}, dv{};
  array lengths{};  ///< if ragged: int32 [rows]
  /// If ragged: int64 [rows + 1], the element at which each row starts and the last one ends.
  array query_starts{}, key_starts{}, result_starts{}, statistic_starts{};
};

/// The elements from one token to the next. A token's heads are dense, and a gradient is laid out
/// as its array is.
struct token_strides {
  i64 query = 0, key = 0, result = 0;  ///< of q; of k and v; of out

  i64 of(array attention_arrays::* member) const {
    using all = attention_arrays;
    if (member == &all::q || member == &all::dq) return query;
    return member == &all::out || member == &all::d_out ? result : key;
  }

  auto operator<=>(const token_strides&) const = default;
};

/// The tokens that a library's kernel takes at a time.
inline constexpr i64 attention_tile = 128;

/// What a library either takes or does not, whatever the lengths.
struct attention_kind {
  dtype type = dtype::bf16;
  i64 heads = 0, key_heads = 0, head_size = 0;
  bool ragged = false;    ///< rows of any length from 1 on lie end to end
  bool one_tile = false;  ///< if ragged: no row is longer than a tile
  token_strides strides{};

  auto operator<=>(const attention_kind&) const = default;
};

/// What a kernel is built for.
struct attention_plan {
  attention_kind kind;
  i64 rows = 0;
  i64 length = 0, tokens = 0;  ///< of a row and of all rows; if ragged, upper bounds

  auto operator<=>(const attention_plan&) const = default;
};

/// Both passes are queued on the compute queue.
class attention_kernel {
 public:
  virtual ~attention_kernel() = default;
  virtual void forward(const attention_arrays& data) = 0;
  virtual void backward(const attention_arrays& data) = 0;
};

/// A library on one device.
class attention_library {
 public:
  virtual ~attention_library() = default;
  virtual std::string name() const = 0;
  virtual bool takes(const attention_kind& kind) const = 0;
  /// Throws a `device_error` with the reason if it cannot.
  virtual std::unique_ptr<attention_kernel> build(const attention_plan& plan) = 0;
};

/// Opens the program's library on a device. It gives null for one that the library does not take.
using attention_opener = std::unique_ptr<attention_library> (*)(device&);

BERTH_SHARED inline attention_opener& open_attention_library() {
  static attention_opener open = nullptr;
  return open;
}

}  // namespace berth::detail
