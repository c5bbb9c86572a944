// Attention from GEMMs, a block of queries at a time, so that its memory is linear in the length.
// It takes any device, element type and head size.
#pragma once

#include <berth/backend/kernels/layers.hpp>
#include <berth/backend/launch.hpp>
#include <berth/backend/multiply.hpp>

#include <array>
#include <cmath>
#include <vector>

namespace berth::detail {

class blocked_attention {
 public:
  /// The queries that it takes at a time.
  static i64 block_size(bool on_cpu) { return on_cpu ? 64 : 256; }

  /// q is [tokens, heads, d], and k and v are [tokens, key-value heads, d].
  blocked_attention(const array& q, const array& k, const array& v, const std::vector<i64>& lengths)
      : lengths_(&lengths),
        extents_(q.extents),
        heads_(k.extents[1]),
        group_(q.extents[1] / heads_),
        block_(block_size(q.place().is_cpu())),
        scale_(1 / std::sqrt(static_cast<float>(q.extents[2]))),
        q_(grouped(q)),
        k_(transposed(k, 0, 1)),
        v_(transposed(v, 0, 1)) {
    const i64 longest = lengths.empty() ? 0 : *std::max_element(lengths.begin(), lengths.end());
    scratch_size_ = {extents_[1] * smaller(block_, longest) * round_up(longest, 8)};
  }

  array forward() const {
    const array out = allocate_like(q_);
    const auto [scores, probabilities] = scratch();
    for_each_block([&, s = scores, p = probabilities](const block& at) {
      softmax(at, s, p, {}, {});
      multiply_into(queries(out, at), tile(p, at), keys(v_, at));
    });
    return ungrouped(out);
  }

  /// The gradients by q, k and v. The scores are computed again.
  std::array<array, 3> backward(const array& gradient) const {
    const array dy = grouped(gradient);
    const array dq = allocate_like(q_);
    const shape by_token = transposed(k_, 0, 1).extents;
    const array dk = transposed(filled(q_.place(), dtype::f32, by_token, 0.0F), 0, 1);
    const array dv = transposed(filled(q_.place(), dtype::f32, by_token, 0.0F), 0, 1);
    const auto [scores, probabilities] = scratch();
    const auto [d_probabilities, d_scores] = scratch();
    for_each_block(
        [&, s = scores, p = probabilities, dp = d_probabilities, ds = d_scores](const block& at) {
          multiply_into(tile(dp, at), queries(dy, at), transposed(keys(v_, at)));
          softmax(at, s, p, dp, ds);
          multiply_into(keys(dv, at), transposed(tile(p, at)), queries(dy, at), 1, 1);
          multiply_into(keys(dk, at), transposed(tile(ds, at)), queries(q_, at), scale_, 1);
          multiply_into(queries(dq, at), tile(ds, at), keys(k_, at), scale_);
        });
    return {ungrouped(dq), as_type(transposed(dk, 0, 1), q_.type),
            as_type(transposed(dv, 0, 1), q_.type)};
  }

 private:
  /// The last `queries` of the `keys` tokens from `start` on.
  struct block {
    i64 start, keys, queries;
  };

  template <class F>
  void for_each_block(const F& f) const {
    i64 start = 0;
    for (const i64 length : *lengths_) {
      for (i64 first = 0; first < length; first += block_)
        f(block{start, smaller(length, first + block_), smaller(block_, length - first)});
      start += length;
    }
  }

  /// [key-value heads, tokens * group, d]: the heads that share keys become rows of one GEMM.
  array grouped(const array& x) const {
    return reshaped(transposed(reshaped(x, {extents_[0], heads_, group_, extents_[2]}), 0, 1),
                    {heads_, extents_[0] * group_, extents_[2]});
  }

  array ungrouped(const array& x) const {
    return as_dense(reshaped(
        transposed(reshaped(x, {heads_, extents_[0], group_, extents_[2]}), 0, 1), extents_));
  }

  array queries(const array& x, const block& at) const {
    return sliced(x, 1, (at.start + at.keys - at.queries) * group_, at.queries * group_);
  }
  static array keys(const array& x, const block& at) { return sliced(x, 1, at.start, at.keys); }

  /// A float buffer, and one for its rounded counterpart.
  std::pair<array, array> scratch() const {
    const array wide = allocate(q_.place(), dtype::f32, scratch_size_);
    return {wide, q_.type == dtype::f32 ? wide : allocate(q_.place(), q_.type, scratch_size_)};
  }

  array tile(const array& buffer, const block& at) const {
    const shape padded{heads_, at.queries * group_, round_up(at.keys, 8)};
    return sliced(reshaped(sliced(buffer, 0, 0, padded.elements()), padded), 2, 0, at.keys);
  }

  void softmax(const block& at, const array& scores, const array& probabilities,
               const array& d_probabilities, const array& d_scores) const {
    multiply_into(tile(scores, at), queries(q_, at), transposed(keys(k_, at)), scale_);
    const auto rows = [&](const array& buffer) {
      return matrix_view{buffer.write(), round_up(at.keys, 8)};
    };
    launch(q_.place(), attention_softmax_kernel{{},
                                                rows(scores),
                                                rows(probabilities),
                                                rows(d_probabilities),
                                                rows(d_scores),
                                                at.queries,
                                                group_,
                                                {extents_[1] * at.queries, at.keys, 4}});
  }

  const std::vector<i64>* lengths_;
  shape extents_;
  i64 heads_, group_, block_;
  float scale_;
  array q_, k_, v_;
  shape scratch_size_;
};

}  // namespace berth::detail
