// Attention on CPU devices, by berth's own flash kernels. It takes any element type, head size and
// option, pads nothing, and gives the same bits on any number of threads.
#pragma once

#include <berth/detail/backend/attention.hpp>
#include <berth/detail/backend/cpu/flash_kernels.hpp>
#include <berth/nn/detail/padded_batch.hpp>

namespace berth::detail {

template <int...>  // as with BERTH_LAZY, for its virtual functions
class flash_attention final : public attention_kernel {
 public:
  /// The most bytes that the forward pass over `data` keeps, for any sequences.
  static i64 most_kept(const attention_arrays& data) {
    return data.q.extents[0] *
           (i64{sizeof(flash_sequence)} + data.q.extents[1] * i64{sizeof(softmax_statistics)});
  }

  /// The bytes that a pass needs besides, if no sequence has more than `longest` queries.
  static i64 most_scratch(const attention_arrays& data, i64 longest) {
    return data.dq ? 4 * terms_shape(data, splits_for(longest, data.k.extents[1])).elements() : 0;
  }

  flash_attention(const attention_arrays& data, const sequence_lengths& sequences,
                  const attention_rule& rule)
      : rule_(rule) {
    const i64 key_heads = data.k.extents[1], group = data.q.extents[1] / key_heads;
    std::vector<flash_sequence> all;
    token_counts first;
    for (const token_counts sequence : sequences) {
      if (sequence == token_counts{}) continue;
      all.push_back({{first, sequence}, blocks_, splits_, splits_for(sequence.queries, key_heads)});
      first = {first.queries + sequence.queries, first.keys + sequence.keys};
      blocks_ += divide_up(sequence.queries * group, flash_columns);
      splits_ += all.back().splits;
      most_splits_ = larger(most_splits_, all.back().splits);
    }
    count_ = std::ssize(all);
    sequences_ = upload(data.q.place(), dtype::u8, {all.size() * sizeof(all[0])}, all.data());
  }

  void forward(const attention_arrays& data) override {
    device& place = data.q.place();
    statistics_ =
        allocate_records<softmax_statistics>(place, data.q.extents[0] * data.q.extents[1]);
    const flash_problem problem =
        problem_of(data, data.out.write_rows(), statistics_.write(), data.lse.write());
    if (multiplies_bf16(data.q.type))
      launch(place, flash_forward_kernel<bf16>{problem, blocks_});
    else
      launch(place, flash_forward_kernel<float>{problem, blocks_});
  }

  void backward(const attention_arrays& data) override {
    device& place = data.q.place();
    const flash_problem problem =
        problem_of(data, data.out.read_rows(), statistics_.read(), data.d_lse.read());
    const array room = allocate(place, dtype::f32, terms_shape(data, most_splits_));
    const flash_key_terms terms{room.write().as<float>(), problem.key_heads, data.k.extents[0],
                                flash_depth(problem.size)};
    const matrix_view d_out = data.d_out.read_rows(), dq = data.dq.write_rows();
    if (multiplies_bf16(data.q.type))
      launch(place, flash_backward_kernel<bf16>{problem, d_out, dq, terms, splits_});
    else
      launch(place, flash_backward_kernel<float>{problem, d_out, dq, terms, splits_});
    launch(place, flash_sum_kernel{problem, terms, data.dk.write_rows(), data.dv.write_rows()});
  }

 private:
  /// A long sequence with few KV heads would leave threads idle. The number follows from the
  /// sequence alone, so that the order of the sums does, and does not grow, so that memory is
  /// linear.
  static i64 splits_for(i64 queries, i64 key_heads) {
    return queries < 512 ? 1 : divide_up(12, key_heads);
  }

  static shape terms_shape(const attention_arrays& data, i64 splits) {
    return {splits, data.k.extents[1], data.k.extents[0], 2 * flash_depth(data.k.extents[2])};
  }

  flash_problem problem_of(const attention_arrays& data, matrix_view out, view statistics,
                           view lse) const {
    return {.sequences = sequences_.read().as<flash_sequence>(),
            .count = count_,
            .key_heads = data.k.extents[1],
            .group = data.q.extents[1] / data.k.extents[1],
            .size = data.q.extents[2],
            .rule = rule_,
            .q = data.q.read_rows(),
            .k = data.k.read_rows(),
            .v = data.v.read_rows(),
            .out = out,
            .statistics = statistics.as<softmax_statistics>(),
            .lse = lse.as<float>()};
  }

  attention_rule rule_;
  array sequences_, statistics_;
  i64 count_ = 0, blocks_ = 0, splits_ = 0, most_splits_ = 1;
};

}  // namespace berth::detail
