// The vocabulary-parallel fused loss. All shards process each chunk of rows in lockstep.
#pragma once

#include <berth/detail/backend/kernels/split_loss.hpp>
#include <berth/loss/detail/fused.hpp>
#include <berth/loss/detail/tokens.hpp>

namespace berth::detail {

/// A shard's tokens, with the softmax statistics of each row merged over all shards. Copies share
/// those, so backward needs no second all-gather.
class shard_tokens : public loss_tokens {
 public:
  shard_tokens(loss_tokens tokens, device& place, i64 first_class, i64 classes)
      : loss_tokens(std::move(tokens)),
        first_class_(first_class),
        classes_(classes),
        whole_(teacher() != nullptr ? allocate_records<divergence_row>(place, rows())
                                    : allocate_records<shard_summary>(place, rows())) {}

  device& place() const { return whole_.place(); }
  i64 first_class() const { return first_class_; }
  i64 classes() const { return classes_; }

  /// The merged statistics, from `first_row` on.
  const shard_summary* whole(i64 first_row) const {
    return reading<shard_summary>(whole_) + first_row;
  }

  /// The same for a divergence.
  array divergence_rows(i64 first_row, i64 count) const {
    constexpr i64 size = sizeof(divergence_row);
    return sliced(whole_, 0, first_row * size, count * size);
  }

  BERTH_LAZY array summary_of(const array& logits, i64 first_row) const {
    array out = allocate_records<shard_summary>(place(), logits.extents[0]);
    launch(place(),
           summarise_shard_kernel{rows_of(logits, first_row, {}, {}), writing<shard_summary>(out)});
    return out;
  }

  /// Merges `all`, which has every shard's statistics for `count` rows.
  BERTH_LAZY void merge(const array& all, i64 first_row, i64 count, bool epilogue) const {
    if (count == 0) return;
    const i64 each = epilogue ? sizeof(epilogue_summary) : sizeof(shard_summary);
    launch(place(), merge_shards_kernel{{count},
                                        table({}),
                                        first_row,
                                        all.read().data,
                                        all.elements() / (count * each),
                                        epilogue,
                                        writing<shard_summary>(whole_) + first_row});
  }

  BERTH_LAZY void differentiate(const array& logits, i64 first_row, const gradient_buffer& gradient,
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

struct fused_operands {
  const shard_tokens* tokens;
  array hidden, weight;
  loss_gradients to;
};

/// Decides on freshly allocated arrays, so that all shards agree whatever their alignment.
inline bool shards_take_epilogue(const loss_settings& settings, const loss_tokens& tokens,
                                 const array& hidden) {
  const array fresh = allocate(hidden.place(), hidden.type, {1, hidden.extents[1]});
  return takes_epilogue(settings, tokens, fresh, fresh);
}

class split_pass {
 public:
  using exchange = std::function<std::vector<array>(const std::vector<array>&)>;

  /// `largest` is the largest shard's vocabulary size, so that all shards choose the same chunks.
  BERTH_LAZY split_pass(const loss_settings& settings, std::vector<fused_operands> shards,
                        i64 largest, bool epilogue)
      : shards_(std::move(shards)), epilogue_(epilogue) {
    const fused_operands& one = shards_[0];
    fused_problem problem = problem_of(*one.tokens, one.hidden, largest, epilogue, one.to);
    for (const fused_operands& each : shards_)
      problem.d_weight = problem.d_weight || each.to.weight.data;
    const chunk_plan plan = plan_chunks(settings.operation, problem, one.hidden.place().tuning(),
                                        settings.workspace_bytes);
    chunk_rows_ = plan.rows;
    for (fused_operands& each : shards_) {
      const i64 classes = each.tokens->classes();
      // A copy is aligned, as the fast kernel needs.
      if (epilogue && !takes_epilogue(settings, *each.tokens, each.hidden, each.weight)) {
        for (array* operand : {&each.hidden, &each.weight})
          *operand = copied(*operand, operand->type);
      }
      steps_.emplace_back(*each.tokens, each.hidden, each.weight, each.to, epilogue,
                          chunk_plan{plan.rows, smaller(plan.columns, classes)});
    }
  }

  /// Without `gather`, reuses the statistics that the forward pass has merged.
  BERTH_LAZY void run(const exchange& gather) {
    const profiler_range range("loss");
    for (fused_chunks& each : steps_) each.begin();
    const i64 rows = shards_[0].tokens->rows();
    for (first_ = 0; first_ < rows; first_ += chunk_rows_) {
      count_ = smaller(chunk_rows_, rows - first_);
      for (fused_chunks& each : steps_) each.select(first_);
      if (shards_[0].tokens->teacher() != nullptr)
        divergence(gather);
      else
        epilogue_ ? epilogue(gather) : row_pass(gather);
    }
  }

 private:
  using shard_step =
      std::function<void(const shard_tokens& tokens, const fused_chunks& steps, std::size_t index)>;

  void on_each(const shard_step& step) const {
    for (std::size_t i = 0; i < steps_.size(); ++i) step(*shards_[i].tokens, steps_[i], i);
  }

  void merge(const std::vector<array>& all) const {
    for (std::size_t i = 0; i < all.size(); ++i)
      shards_[i].tokens->merge(all[i], first_, count_, epilogue_);
  }

  BERTH_LAZY void row_pass(const exchange& gather) const {
    std::vector<array> logits, summaries;
    on_each([&](const shard_tokens& tokens, const fused_chunks& steps, std::size_t) {
      logits.push_back(steps.logits());
      if (gather) summaries.push_back(tokens.summary_of(logits.back(), first_));
    });
    if (gather) merge(gather(summaries));
    on_each([&](const shard_tokens& tokens, const fused_chunks& steps, std::size_t i) {
      if (!steps.differentiates() || tokens.classes() == 0) return;
      tokens.differentiate(logits[i], first_, {logits[i]}, steps.upstream());
      steps.backward_from(logits[i]);
    });
  }

  BERTH_LAZY void divergence(const exchange& gather) const {
    std::vector<array> logits, teacher_logits, whole;
    on_each([&](const shard_tokens& tokens, const fused_chunks& steps, std::size_t) {
      logits.push_back(steps.logits());
      teacher_logits.push_back(steps.teacher_logits());
      whole.push_back(tokens.divergence_rows(first_, count_));
    });
    std::vector<array> given = gather ? std::vector<array>(whole.size()) : whole;
    const auto run_stage = [&](divergence_stage stage, const std::vector<array>& out) {
      on_each([&](const shard_tokens& tokens, const fused_chunks& steps, std::size_t i) {
        const bool differentiates =
            stage == divergence_stage::conclude && steps.differentiates() && tokens.classes() > 0;
        divergence_kernel kernel = divergence_pass(tokens, logits[i], teacher_logits[i], first_,
                                                   differentiates, steps.upstream());
        kernel.stage = stage;
        kernel.first_class = static_cast<int>(tokens.first_class());
        kernel.given = reading<divergence_row>(given[i]);
        kernel.shards = given[i].elements() / whole[i].elements();
        if (gather) kernel.out = writing<divergence_row>(out[i]);
        launch(tokens.place(), kernel);
        if (differentiates) steps.backward_from(logits[i]);
      });
    };
    for (const auto stage : {divergence_stage::summarize, divergence_stage::measure}) {
      if (!gather) break;
      std::vector<array> own = whole;
      for (array& each : own) each = allocate_like(each);
      run_stage(stage, own);
      given = gather(own);
    }
    run_stage(divergence_stage::conclude, whole);
  }

  BERTH_LAZY void epilogue(const exchange& gather) const {
    std::vector<array> labels, summaries;
    on_each([&](const shard_tokens& tokens, const fused_chunks& steps, std::size_t) {
      steps.find_labels(steps.lay_out(tokens.first_class()));
      labels.push_back(steps.label_logits());
    });
    labels = gather ? gather(labels) : std::vector<array>(labels.size());
    on_each([&](const shard_tokens& tokens, const fused_chunks& steps, std::size_t i) {
      const epilogue_chunk chunk = steps.lay_out(tokens.first_class());
      launch(tokens.place(), share_offsets_kernel{{count_},
                                                  chunk,
                                                  tokens.table({}),
                                                  first_,
                                                  reading<float>(labels[i]),
                                                  labels[i] ? labels[i].elements() / count_ : 0,
                                                  tokens.whole(first_)});
      steps.exponentiate(chunk);
      if (!gather) return;
      summaries.push_back(allocate_records<epilogue_summary>(tokens.place(), count_));
      launch(tokens.place(),
             summarise_epilogue_kernel{chunk, writing<epilogue_summary>(summaries.back())});
    });
    if (gather) merge(gather(summaries));
    on_each([&](const shard_tokens& tokens, const fused_chunks& steps, std::size_t) {
      if (steps.differentiates() && tokens.classes() > 0)
        steps.finish(steps.lay_out(tokens.first_class()), tokens.whole(first_));
    });
  }

  std::vector<fused_operands> shards_;
  std::vector<fused_chunks> steps_;
  bool epilogue_;
  i64 chunk_rows_ = 0;
  i64 first_ = 0, count_ = 0;  ///< the current chunk's rows
};

}  // namespace berth::detail
