// Attention from GEMMs, a block of queries at a time, so that its memory is linear in the length.
// Rows of similar length are one batch of each GEMM. It takes any device, element type and head
// size.
#pragma once

#include <berth/backend/attention.hpp>
#include <berth/backend/multiply.hpp>
#include <berth/nn/detail/padded_rows.hpp>

#include <cmath>
#include <numeric>

namespace berth::detail {

class blocked_attention {
 public:
  struct limits {
    i64 block;   ///< queries at a time
    i64 scores;  ///< of one head at a time, unless a single row needs more
    i64 waste;   ///< tokens of padding that cost as much as the launches of one more batch
  };

  /// A CPU's scores should stay in its cache, and a GPU's should fill it with work.
  static limits limits_on(bool cpu) {
    return cpu ? limits{.block = 64, .scores = 1 << 12, .waste = 16}
               : limits{.block = 256, .scores = 1 << 20, .waste = 160};
  }

  /// cuBLAS's fast kernels need a multiple of 8.
  static i64 padded_length(i64 length) { return round_up(length, 8); }

  blocked_attention(device& place, const std::vector<i64>& lengths)
      : limits_(limits_on(place.is_cpu())) {
    const i64 tokens = padded_length(std::accumulate(lengths.begin(), lengths.end(), i64{0}));
    const auto most_rows = [&](i64 length) {
      return smaller(tokens, limits_.scores / smaller(limits_.block, length)) / length;
    };
    batches_ = padded_rows::share_out(place, lengths, {padded_length, most_rows, limits_.waste});
  }

  void forward(const attention_arrays& data) const {
    for (const padded_rows& rows : batches_) {
      const batch own(rows, data, limits_.block);
      const array out = allocate_like(own.q);
      const score_buffers p = own.scratch();
      own.pad({});
      own.for_each_block([&](const block& at) {
        own.softmax(at, p, {});
        multiply_into(own.queries(out, at), own.tile(p.rounded, at), keys(own.v, at));
      });
      rows.unpad({{data.out, out}}, own.key_heads);
    }
  }

  /// The scores are computed again, and `data.out` is not needed.
  void backward(const attention_arrays& data) const {
    for (const padded_rows& rows : batches_) {
      const batch own(rows, data, limits_.block);
      const array dy = allocate_like(own.q);
      const array dq = allocate_like(own.q);
      // Sums over several blocks need float.
      const dtype type = rows.length() > limits_.block ? dtype::f32 : own.k.type;
      const array dk = allocate(dy.place(), type, own.k.extents);
      const array dv = allocate_like(dk);
      const score_buffers p = own.scratch();
      const score_buffers ds = own.scratch();
      own.pad({{data.d_out, dy}});
      own.for_each_block([&](const block& at) {
        const float beta = at.keys == rows.length() ? 0 : 1;
        const array slopes = own.tile(ds.rounded, at);
        multiply_into(own.tile(ds.wide, at), own.queries(dy, at), transposed(keys(own.v, at)));
        own.softmax(at, p, ds);
        multiply_into(keys(dv, at), transposed(own.tile(p.rounded, at)), own.queries(dy, at), 1,
                      beta);
        multiply_into(keys(dk, at), transposed(slopes), own.queries(own.q, at), own.scale, beta);
        multiply_into(own.queries(dq, at), slopes, keys(own.k, at), own.scale);
      });
      rows.unpad({{data.dq, dq}, {data.dk, dk}, {data.dv, dv}}, own.key_heads);
    }
  }

 private:
  /// The last `queries` of a row's first `keys` tokens.
  struct block {
    i64 keys, queries;
  };

  /// A GEMM's float result, and what the softmax makes of it. For float they are one buffer.
  struct score_buffers {
    array wide{}, rounded{};
  };

  static array keys(const array& x, const block& at) { return sliced(x, 1, 0, at.keys); }

  /// The operands of some rows. The heads that share keys become rows of one GEMM.
  struct batch {
    const padded_rows& rows;
    const attention_arrays& data;
    i64 block_size;
    i64 key_heads = data.k.extents[1];
    i64 group = data.q.extents[1] / key_heads;
    float scale = 1 / std::sqrt(static_cast<float>(data.q.extents[2]));
    array q = operand(group), k = operand(1), v = operand(1);

    batch(const padded_rows& own, const attention_arrays& all, i64 queries)
        : rows(own), data(all), block_size(queries) {}

    array operand(i64 heads) const {
      return allocate(data.q.place(), data.q.type,
                      {key_heads * rows.rows(), rows.length() * heads, data.q.extents[2]});
    }

    void pad(std::vector<padded_rows::pair> arrays) const {
      arrays.insert(arrays.end(), {{data.q, q}, {data.k, k}, {data.v, v}});
      rows.pad(arrays, key_heads);
    }

    /// The last block comes first. It sees every key, so it writes all of dk and dv.
    template <class F>
    void for_each_block(const F& f) const {
      for (i64 first = (rows.length() - 1) / block_size * block_size; first >= 0;
           first -= block_size) {
        const i64 queries = smaller(block_size, rows.length() - first);
        f(block{first + queries, queries});
      }
    }

    array queries(const array& x, const block& at) const {
      return sliced(x, 1, (at.keys - at.queries) * group, at.queries * group);
    }

    shape tile_shape(const block& at) const { return {q.extents[0], at.queries * group, at.keys}; }

    score_buffers scratch() const {
      const shape size{tile_shape({rows.length(), smaller(block_size, rows.length())}).elements()};
      const array wide = allocate(q.place(), dtype::f32, size);
      return {wide, q.type == dtype::f32 ? wide : allocate(q.place(), q.type, size)};
    }

    array tile(const array& buffer, const block& at) const {
      return reshaped(sliced(buffer, 0, 0, tile_shape(at).elements()), tile_shape(at));
    }

    void softmax(const block& at, const score_buffers& p, const score_buffers& ds) const {
      multiply_into(tile(p.wide, at), queries(q, at), transposed(keys(k, at)), scale);
      const auto lines = [&](const array& buffer) { return matrix_view{buffer.write(), at.keys}; };
      launch(q.place(), attention_softmax_kernel{{},
                                                 lines(p.wide),
                                                 lines(p.rounded),
                                                 lines(ds.wide),
                                                 lines(ds.rounded),
                                                 at.queries,
                                                 group,
                                                 {leading(tile_shape(at)).elements(), at.keys, 4}});
    }
  };

  limits limits_;
  std::vector<padded_rows> batches_;
};

}  // namespace berth::detail
