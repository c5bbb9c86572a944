// Token dispatch: a batch's tokens, sorted by expert. Only the device knows how many each expert
// has, so the host allocates for the most that there can be.
#pragma once

#include <berth/detail/backend/kernels/dispatch.hpp>
#include <berth/detail/backend/kernels/rows.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/map.hpp>

#include <bit>

namespace berth::detail {

class dispatch {
 public:
  /// `chosen` is a dense [tokens, active]. A choice gets a row if it is one of the `experts` from
  /// `first_expert` on.
  BERTH_LAZY dispatch(const array& chosen, i64 first_expert, i64 experts)
      : tokens_(chosen.extents[0]),
        active_(chosen.extents[1]),
        experts_(experts),
        block_(block_for(chosen.place().tuning().experts, choices(), experts)),
        rows_((choices() + slots() * (block_ - 1)) / block_ * block_) {
    require(rows_ <= std::numeric_limits<int>::max(), "experts: ", tokens_, " tokens with ",
            active_, " experts each are too many for one batch");
    device& target = chosen.place();
    memory_ = filled(target, dtype::i32, {choices() + 2 * rows_ + 2 * experts + 1 + slots()}, -1);
    const dispatch_table filling = table_at(memory_.write());
    const i64 runs = divide_up(choices(), dispatch_kernel::run);
    const array counts = allocate(target, dtype::i32, {runs, experts});
    dispatch_kernel walk{filling,      chosen.read().as<int>(),  choices(), active_,
                         first_expert, counts.write().as<int>(), false};
    launch(target, walk);
    launch(target, dispatch_offsets_kernel{filling, walk.counts, runs});
    walk.places = true;
    launch(target, walk);
  }

  device& place() const { return memory_.place(); }
  i64 tokens() const { return tokens_; }
  i64 experts() const { return experts_; }
  i64 choices() const { return tokens_ * active_; }
  i64 slots() const { return smaller(experts_, choices()); }
  i64 rows() const { return rows_; }
  i64 block() const { return block_; }

  /// An upper bound for smaller batches too, which may have more blocks of fewer rows.
  i64 most_blocks() const { return larger(rows_ / block_, smaller(choices(), 7 * experts_)); }

  /// For a kernel that is about to be queued.
  dispatch_table table() const { return table_at(memory_.read()); }

  /// Each row starts at a multiple of 16 bytes, as cuBLAS's batches need.
  array allocate_rows(dtype type, i64 columns) const {
    return allocate_strided(place(), type, rows_, columns, round_up(columns, 8));
  }

  /// Each row gets its token's values, and padding gets zeros.
  array gather(const array& x, dtype type) const { return gather_by(table().token_in, x, type); }

  /// The same for a dense [tokens, active] with a number for each choice. The result is one column.
  array gather_choices(const array& x, dtype type) const {
    return gather_by(table().choice_in, reshaped(x, {choices(), 1}), type);
  }

  /// Each token gets the sum of its rows, and of its row in `added` if that is there.
  BERTH_LAZY array combine(const array& rows, dtype type, const array& added = {}) const {
    array y = allocate(place(), type, {tokens_, rows.extents[1]});
    launch(place(), combine_kernel{.rows = rows.read_rows(),
                                   .added = added.read_rows(),
                                   .y = y.write_rows(),
                                   .row_of = table().row_of,
                                   .size = {tokens_, rows.extents[1], active_}});
    return y;
  }

 private:
  BERTH_LAZY array gather_by(int* index, const array& x, dtype type) const {
    array out = allocate_rows(type, x.extents[1]);
    launch(place(), gather_rows_kernel{.from = x.read_rows(),
                                       .to = out.write_rows(),
                                       .index = {index, dtype::i32},
                                       .available = x.extents[0],
                                       .size = {rows_, x.extents[1]}});
    return out;
  }

  /// At most a third of an expert's mean rows, so at most a quarter of all rows are padding.
  static i64 block_for(const expert_tuning& tuning, i64 choices, i64 experts) {
    const i64 most = smaller(tuning.most_block_rows, choices / (3 * experts));
    return static_cast<i64>(std::bit_floor(static_cast<u64>(larger<i64>(most, 1))));
  }

  dispatch_table table_at(view start) const {
    int* next = start.as<int>();
    const auto take = [&next](i64 count) { return std::exchange(next, next + count); };
    return {experts_,           block_,         take(choices()), take(rows_), take(rows_),
            take(experts_ + 1), take(experts_), take(slots())};
  }

  i64 tokens_, active_, experts_, block_, rows_;
  array memory_;
};

}  // namespace berth::detail
