// Attention from GEMMs, a block of queries at a time, so that its memory is linear in the length.
// A block meets only the keys that one of its queries may see, and sequences of similar length are
// one batch of each GEMM. It takes any device, element type, head size and option.
#pragma once

#include <berth/detail/backend/attention.hpp>
#include <berth/detail/backend/multiply.hpp>
#include <berth/nn/detail/padded_batch.hpp>

namespace berth::detail {

template <int...>  // as with BERTH_LAZY, for its virtual functions
class blocked_attention final : public attention_kernel {
 public:
  /// cuBLAS's fast kernels need a multiple of 8.
  static i64 padded_length(i64 length) { return round_up(length, 8); }

  /// The most bytes that the pass over `data` needs, for any sequences of at most `longest` tokens
  /// with a key for each query.
  static i64 most_scratch(const attention_arrays& data, i64 longest) {
    const attention_tuning& most = data.q.place().tuning().attention;
    const i64 length = padded_length(longest);
    const i64 tokens = larger(length, data.q.extents[0] / 2);
    const i64 block = smaller(most.block, length);
    const i64 scores =
        data.q.extents[1] * smaller(tokens * block, larger(most.scores, block * length));
    const i64 size = size_of(data.q.type);
    const i64 queries = tokens * data.q.extents[1] * data.q.extents[2];
    const i64 keys = tokens * data.k.extents[1] * data.k.extents[2];
    const i64 score_bytes = scores * (data.q.type == dtype::f32 ? 4 : 4 + size);
    const i64 forward = size * (2 * queries + 2 * keys) + score_bytes;
    return data.dq ? forward + size * queries + 8 * keys + score_bytes : forward;
  }

  blocked_attention(device& place, const sequence_lengths& sequences, const attention_rule& rule)
      : rule_(rule), block_(place.tuning().attention.block) {
    const attention_tuning& most = place.tuning().attention;
    const token_counts all = sum_of(sequences);
    const auto most_sequences = [&](token_counts length) {
      // At most half of the tokens at a time, which halves the scratch for one more batch.
      return std::min({all.queries / 2 / length.queries, all.keys / 2 / length.keys,
                       most.scores / (smaller(block_, length.queries) * length.keys)});
    };
    batches_ =
        padded_batch::batches_of(place, sequences, {padded_length, most_sequences, most.waste});
  }

  void forward(const attention_arrays& data) override {
    if (data.lse)
      map_into(data.lse, formula::copy, -infinity);  // a block without keys launches nothing
    for (const padded_batch& sequences : batches_) {
      const batch own(sequences, data, rule_, block_);
      const array out = allocate_like(own.q);
      const score_buffers p = own.scratch();
      own.pad({});
      for (const block& at : own.blocks) {
        own.softmax(at, p, {});
        multiply_into(own.queries(out, at), own.tile(p.rounded, at), keys(own.v, at));
      }
      sequences.unpad({{data.out, out}}, own.key_heads);
    }
  }

  bool needs_result() const override { return false; }  // backward computes the scores again

  void backward(const attention_arrays& data) override {
    for (const padded_batch& sequences : batches_) {
      const batch own(sequences, data, rule_, block_);
      const array dy = allocate_like(own.q);
      const array dq = allocate_like(own.q);
      // Sums over several blocks need float.
      const array dk =
          allocate(dy.place(), own.blocks.size() > 1 ? dtype::f32 : own.k.type, own.k.extents);
      const array dv = allocate_like(dk);
      const score_buffers p = own.scratch();
      const score_buffers ds = own.scratch();
      own.pad({{data.d_out, dy}});
      // If the first block to run meets every key, it writes all of dk and dv.
      float beta = own.blocks[0].keys == sequences.length().keys ? 0 : 1;
      if (beta != 0) {
        for (const array& sum : {dk, dv}) map_into(sum, formula::copy, 0.0F);
      }
      for (const block& at : own.blocks) {
        const array slopes = own.tile(ds.rounded, at);
        multiply_into(own.tile(ds.wide, at), own.queries(dy, at), transposed(keys(own.v, at)));
        own.softmax(at, p, ds);
        multiply_into(keys(dv, at), transposed(own.tile(p.rounded, at)), own.queries(dy, at), 1,
                      beta);
        multiply_into(keys(dk, at), transposed(slopes), own.queries(own.q, at), rule_.scale, beta);
        multiply_into(own.queries(dq, at), slopes, keys(own.k, at), rule_.scale);
        beta = 1;
      }
      sequences.unpad({{data.dq, dq},
                       {.packed = data.dk, .padded = dk, .by_key = true},
                       {.packed = data.dv, .padded = dv, .by_key = true}},
                      own.key_heads);
    }
  }

 private:
  /// There may be no keys. The GEMMs then give zeros.
  struct block {
    i64 first_query, queries, first_key, keys;
  };

  /// A GEMM's float result, and what the softmax makes of it. For float they are one buffer.
  struct score_buffers {
    array wide{}, rounded{};
  };

  static array keys(const array& x, const block& at) { return sliced(x, 1, at.first_key, at.keys); }

  /// The operands of some sequences. The query heads of a GQA group become rows of one GEMM.
  struct batch {
    const padded_batch& sequences;
    const attention_arrays& data;
    const attention_rule& rule;
    std::vector<block> blocks;  ///< the last queries first, as they see the most keys
    i64 key_heads = data.k.extents[1];
    i64 group = data.q.extents[1] / key_heads;
    array q = operand(sequences.length().queries * group);
    array k = operand(sequences.length().keys), v = operand(sequences.length().keys);

    batch(const padded_batch& own, const attention_arrays& all, const attention_rule& given,
          i64 size)
        : sequences(own), data(all), rule(given) {
      const auto shift = [](token_counts sequence) { return sequence.keys - sequence.queries; };
      const auto [least, most] = std::ranges::minmax(sequences.sequences(), {}, shift);
      const token_counts length = sequences.length();
      for (i64 first = (length.queries - 1) / size * size; first >= 0; first -= size) {
        const i64 queries = smaller(size, length.queries - first);
        const i64 begin = rule.seen_from(first + shift(least), length.keys).first / 8 * 8;
        const i64 end = rule.seen_from(first + queries - 1 + shift(most), length.keys).end;
        blocks.push_back({first, queries, begin, padded_length(larger<i64>(end - begin, 0))});
      }
    }

    array operand(i64 height) const {
      return allocate(data.q.place(), data.q.type,
                      {key_heads * sequences.count(), height, data.q.extents[2]});
    }

    void pad(std::vector<padded_batch::pair> arrays) const {
      arrays.insert(arrays.end(), {{data.q, q},
                                   {.packed = data.k, .padded = k, .by_key = true},
                                   {.packed = data.v, .padded = v, .by_key = true}});
      sequences.pad(arrays, key_heads);
    }

    array queries(const array& x, const block& at) const {
      return sliced(x, 1, at.first_query * group, at.queries * group);
    }

    shape tile_shape(const block& at) const { return {q.extents[0], at.queries * group, at.keys}; }

    score_buffers scratch() const {
      i64 size = 0;
      for (const block& at : blocks) size = larger(size, tile_shape(at).elements());
      const array wide = allocate(q.place(), dtype::f32, {size});
      return {wide, q.type == dtype::f32 ? wide : allocate(q.place(), q.type, {size})};
    }

    array tile(const array& buffer, const block& at) const {
      return reshaped(sliced(buffer, 0, 0, tile_shape(at).elements()), tile_shape(at));
    }

    void softmax(const block& at, const score_buffers& p, const score_buffers& ds) const {
      multiply_into(tile(p.wide, at), queries(q, at), transposed(keys(k, at)), rule.scale);
      const auto lines = [&](const array& buffer) { return matrix_view{buffer.write(), at.keys}; };
      attention_softmax_kernel kernel;
      kernel.scores = lines(p.wide);
      kernel.probabilities = lines(p.rounded);
      kernel.d_probabilities = lines(ds.wide);
      kernel.d_scores = lines(ds.rounded);
      kernel.lse = ds.wide ? nullptr : data.lse.write().as<float>();
      kernel.d_lse = data.d_lse.read().as<float>();
      if (data.bias) {
        kernel.bias = {data.bias.read(), data.bias.strides[0], data.bias.strides[1],
                       data.bias.strides[2]};
        if (data.d_bias)
          kernel.d_bias = {data.d_bias.write(), data.d_bias.strides[0], data.d_bias.strides[1],
                           data.d_bias.strides[2]};
      }
      kernel.heads = data.q.extents[1];
      kernel.rule = rule;
      kernel.spans = sequences.spans();
      kernel.sequences = sequences.count();
      kernel.first = {at.first_query, at.first_key};
      kernel.queries = at.queries;
      kernel.group = group;
      kernel.size = {leading(tile_shape(at)).elements(), at.keys, 4};
      launch(q.place(), kernel);
    }
  };

  attention_rule rule_;
  i64 block_;
  std::vector<padded_batch> batches_;
};

}  // namespace berth::detail
