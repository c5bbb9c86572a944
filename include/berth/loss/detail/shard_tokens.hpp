// A shard's side of a split loss: what it tells of its logits, and what it does with the answers.
#pragma once

#include <berth/detail/backend/kernels/split_loss.hpp>
#include <berth/loss/detail/tokens.hpp>

namespace berth::detail {

/// Copies share the rows' summaries, so a backward function needs no second exchange.
class shard_tokens : public loss_tokens {
 public:
  shard_tokens(loss_tokens tokens, device& place, i64 first_class, i64 classes)
      : loss_tokens(std::move(tokens)),
        first_class_(first_class),
        classes_(classes),
        whole_(allocate_records<shard_summary>(place, rows())) {}

  device& place() const { return whole_.place(); }
  i64 first_class() const { return first_class_; }
  i64 classes() const { return classes_; }

  /// From `first_row` on, once they are merged.
  const shard_summary* whole(i64 first_row) const {
    return reading<shard_summary>(whole_) + first_row;
  }

  array summary_of(const array& logits, i64 first_row) const {
    array out = allocate_records<shard_summary>(place(), logits.extents[0]);
    launch(place(),
           summarise_shard_kernel{rows_of(logits, first_row, {}, {}), writing<shard_summary>(out)});
    return out;
  }

  /// `all` has every shard's summaries of so many rows.
  void merge(const array& all, i64 first_row, i64 count, bool epilogue) const {
    if (count == 0) return;
    launch(place(), merge_shards_kernel{{count},
                                        table({}),
                                        first_row,
                                        reading<shard_summary>(all),
                                        all.elements() / (count * i64{sizeof(shard_summary)}),
                                        epilogue,
                                        writing<shard_summary>(whole_) + first_row});
  }

  void differentiate(const array& logits, i64 first_row, const gradient_buffer& gradient,
                     const array& upstream) const {
    if (!gradient.data || classes_ == 0) return;
    launch(place(), shard_gradient_kernel{rows_of(logits, first_row, gradient, upstream),
                                          table(upstream), whole(first_row)});
  }

 private:
  shard_rows rows_of(const array& logits, i64 first_row, const gradient_buffer& gradient,
                     const array& upstream) const {
    row_pass_kernel own = pass(logits, first_row, gradient, upstream);
    own.table.vocabulary = classes_;
    if (own.table.class_weight != nullptr) own.table.class_weight += first_class_;
    return {own, static_cast<int>(first_class_)};
  }

  i64 first_class_, classes_;
  array whole_;
};

}  // namespace berth::detail
