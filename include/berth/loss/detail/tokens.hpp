// Argument checks, label preparation and the final reduction, shared by all losses.
#pragma once

#include <limits>

#include <berth/detail/backend/array.hpp>
#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/cpu/row_pass.hpp>
#include <berth/detail/backend/kernels/rows.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/multiply.hpp>
#include <berth/detail/math/scalar.hpp>
#include <berth/loss/detail/settings.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_LAZY inline void check_teacher(const char* name, const teacher_side& teacher,
                                     const shape& input, i64 own_classes) {
  const shape &hidden = (*teacher.hidden).extents, &head = teacher.head.extents;
  require(hidden.rank() == input.rank() && leading(hidden) == leading(input), name,
          ": the student's hidden states have shape ", input, " and the teacher's ", hidden,
          ", but only their last axes may differ");
  require(head.rank() == 2 && head[1] == hidden[-1], name,
          ": the teacher's hidden states of shape ", hidden, " do not fit its weight of shape ",
          head, ", which is [vocabulary, hidden]");
  require(head[0] == own_classes, name, ": the student's head has ", own_classes,
          " classes and the teacher's ", head[0], "; they need the same vocabulary");
  require(!*teacher.bias || (*teacher.bias).extents == shape{own_classes}, name,
          ": teacher_bias has shape ", (*teacher.bias).extents, ", not ", shape{own_classes});
  require(teacher.softcap >= 0 && is_finite(teacher.softcap), name, ": teacher_softcap ",
          teacher.softcap, " is negative or not finite; 0 means none");
  check_divergence(name, teacher);
}

/// `own_classes` is this shard's part of the vocabulary, or all of it.
BERTH_LAZY inline void check_settings(const loss_settings& settings, const shape& input,
                                      const shape& labels, i64 vocabulary, i64 own_classes) {
  const char* name = settings.operation;
  require(labels == leading(input), name, ": the input has shape ", input, ", so the labels need ",
          leading(input), ", not ", labels);
  constexpr i64 most = std::numeric_limits<int>::max() - (1 << 16);
  require(vocabulary >= 1 && vocabulary <= most, name, ": a vocabulary of ", vocabulary,
          " is not between 1 and ", most);
  require(labels.elements() <= most, name, ": ", labels.elements(), " tokens are more than ", most,
          "; split the batch");
  require(settings.smoothing >= 0 && settings.smoothing <= 1, name, ": label_smoothing ",
          settings.smoothing, " is not between 0 and 1");
  require(settings.softcap >= 0 && is_finite(settings.softcap), name, ": softcap ",
          settings.softcap, " is negative or not finite; 0 means none");
  require(settings.z_loss >= 0 && is_finite(settings.z_loss), name, ": z_loss ", settings.z_loss,
          " is negative or not finite");
  require(is_finite(settings.logit_scale), name, ": logit_scale ", settings.logit_scale,
          " is not finite");
  require(settings.counted_rows.value_or(0) >= 0, name, ": counted_rows ",
          settings.counted_rows.value_or(0), " is negative");
  require(!settings.n_items || settings.reduce == reduction::mean, name,
          ": n_items divides a mean, and this reduction is not one");
  const auto check_shape = [name](const char* option, const variable& x, const shape& extents) {
    require(!x || x.value.extents == extents, name, ": ", option, " has shape ", x.value.extents,
            ", not ", extents);
  };
  const auto check_constant = [name](const char* option, const variable& x) {
    require(!x.tracked(), name, ": ", option, " gets no gradient; detach it");
  };
  check_shape("class_weight", settings.class_weight, {vocabulary});
  check_constant("class_weight", settings.class_weight);
  check_shape("token_weight", settings.token_weight, labels);
  check_constant("token_weight", settings.token_weight);
  check_shape("bias", settings.bias, {own_classes});
  const auto check_scalar = [&](const char* option, const scalar_value& x) {
    require(x.host.value_or(0) >= 0, name, ": ", option, " ", x.host.value_or(0),
            " is negative or not a number");
    require(!x.stored || x.stored.value.elements() == 1, name, ": ", option, " has shape ",
            x.stored.value.extents, ", not one element");
    check_constant(option, x.stored);
  };
  check_scalar("n_items", settings.n_items);
  check_scalar("loss_scale", settings.loss_scale);
  if (settings.teacher) check_teacher(name, *settings.teacher, input, own_classes);
}

/// Checks the caller's buffers, and returns them with the input's gradient as rows.
BERTH_LAZY inline loss_gradients checked_buffers(const loss_settings& settings,
                                                 loss_gradients buffers, const array& loss,
                                                 const shape& input, const shape& weight) {
  const char* name = settings.operation;
  const auto check = [name](const char* buffer, const array& x, const shape& extents) {
    require(!x || x.extents == extents || (extents.rank() == 0 && x.elements() == 1), name, ": ",
            buffer, " has shape ", x.extents, ", not ", extents);
  };
  const shape result = settings.reduce == reduction::none ? leading(input) : shape{};
  check("loss", loss, result);
  check("upstream", buffers.upstream, result);
  check("d_input", buffers.input.data, input);
  check("d_weight", buffers.weight.data, weight);
  require(!buffers.bias.data || settings.bias, name, ": d_bias is given, but no bias");
  check("d_bias", buffers.bias.data, settings.bias.value.extents);
  for (const array& written : {loss, buffers.input.data, buffers.weight.data, buffers.bias.data})
    require_distinct_elements(name, written);
  if (buffers.input.data) {
    const auto rows = viewed(buffers.input.data, {leading(input).elements(), input[-1]});
    require(rows && (rows->strides[1] == 1 || input[-1] <= 1), name,
            ": d_input needs dense, evenly spaced rows, not the strides ",
            buffers.input.data.strides);
    buffers.input.data = *rows;
  }
  return buffers;
}

template <class T>
T* reading(const array& x) {
  return x.read().as<T>();
}

template <class T>
T* writing(const array& x) {
  return x.write().as<T>();
}

/// A batch's targets, weights and per-token results. The constructor launches the label kernels.
class loss_tokens {
 public:
  /// With `may_compact`, ignored tokens get no row of logits, if the settings allow that. A
  /// vocabulary shard passes its size as `own_classes`.
  BERTH_LAZY loss_tokens(const loss_settings& settings, const shape& input, const array& labels,
                         i64 all_classes, bool may_compact, std::optional<i64> own_classes = {})
      : place_(&labels.place()),
        extents_(labels.extents),
        per_token_(settings.reduce == reduction::none),
        shift_(settings.shift),
        transform_{settings.logit_scale, settings.softcap},
        teacher_(settings.teacher) {
    check_settings(settings, input, extents_, all_classes, own_classes.value_or(all_classes));
    const i64 tokens = extents_.elements();
    class_weight_ = as_dense(settings.class_weight.value, dtype::f32);
    token_weight_ = as_dense(settings.token_weight.value, dtype::f32);
    loss_scale_ = as_dense(settings.loss_scale.stored.value, dtype::f32);
    bias_ = as_dense(settings.bias.value);
    constants_.host_loss_scale = static_cast<float>(settings.loss_scale.host.value_or(1));
    constants_.smoothing = settings.smoothing;
    constants_.z_loss = settings.z_loss;
    constants_.vocabulary = all_classes;
    constants_.describes_all = settings.lse != nullptr || settings.argmax != nullptr ||
                               (settings.entropy != nullptr && !settings.only_counted_entropy);

    const i64 most_counted = smaller(tokens, settings.counted_rows.value_or(tokens));
    const bool compact = may_compact && most_counted < tokens && !constants_.describes_all;
    rows_ = compact ? most_counted : tokens;
    targets_ = allocate(*place_, dtype::i32, {tokens});
    losses_ = allocate(*place_, dtype::f32, extents_);
    totals_ = allocate_records<loss_totals>(*place_, 1);
    if (settings.lse != nullptr) lse_ = allocate_like(losses_);
    if (settings.entropy != nullptr) entropy_ = filled(*place_, dtype::f32, extents_, 0.0F);
    if (settings.argmax != nullptr || settings.accuracy != nullptr)
      argmax_ = allocate(*place_, dtype::i64, extents_);
    if (compact) selection_ = allocate_like(targets_);
    const array candidates = compact ? allocate_like(targets_) : array{};
    const array dense_labels = as_dense(labels);

    prepare_labels_kernel prepare;
    prepare.operation = settings.operation;
    prepare.labels = dense_labels.read();
    prepare.tokens = tokens;
    prepare.vocabulary = all_classes;
    prepare.ignore_index = settings.ignore_index;
    prepare.shifted_length = !shift_ ? 0 : (extents_.rank() == 0 ? 1 : extents_[-1]);
    prepare.average = settings.reduce == reduction::mean;
    prepare.n_items = settings.n_items.stored.value.read();
    prepare.host_n_items = static_cast<float>(settings.n_items.host.value_or(-1));
    prepare.class_weight = reading<float>(*class_weight_);
    prepare.smoothing = settings.smoothing != 0;
    prepare.most_counted = most_counted;
    prepare.targets = writing<int>(targets_);
    prepare.losses = writing<float>(losses_);
    prepare.candidates = writing<int>(candidates);
    prepare.selection = writing<int>(selection_);
    prepare.totals = writing<loss_totals>(totals_);
    prepare.faults = place_->faults();
    launch(*place_, prepare);
    if (compact)
      launch(*place_, select_tokens_kernel{.candidates = prepare.candidates,
                                           .selection = prepare.selection,
                                           .tokens = tokens});
  }

  /// How many rows of logits the loss needs.
  i64 rows() const { return rows_; }
  const array& selection() const { return selection_; }  ///< each row's token, if compacted
  bool per_token() const { return per_token_; }
  const logit_transform& transform() const { return transform_; }
  const teacher_side* teacher() const { return teacher_.get(); }  ///< null for cross-entropy

  /// Whether an option needs the individual logits, which rules out the epilogue path.
  bool needs_logits() const {
    return *bias_ || lse_ || argmax_ || entropy_ || constants_.smoothing != 0 ||
           transform_.softcap != 0 || teacher_;
  }

  /// `upstream` is dense, in float, and alive until the kernels are queued.
  BERTH_LAZY token_table table(const array& upstream) const {
    token_table out = constants_;
    out.targets = reading<int>(targets_);
    out.selection = reading<int>(selection_);
    out.totals = reading<loss_totals>(totals_);
    out.class_weight = reading<float>(*class_weight_);
    if (*token_weight_) out.token_weight = reading<float>(*token_weight_) + (shift_ ? 1 : 0);
    out.upstream = reading<float>(upstream);
    out.upstream_stride = per_token_ ? 1 : 0;
    out.loss_scale = reading<float>(*loss_scale_);
    out.losses = writing<float>(losses_);
    out.lse = writing<float>(lse_);
    out.argmax = writing<i64>(argmax_);
    out.entropy = writing<float>(entropy_);
    return out;
  }

  /// The row pass over `logits`, which are the rows from `first_row` on.
  BERTH_LAZY row_pass_kernel pass(const array& logits, i64 first_row,
                                  const gradient_buffer& gradient, const array& upstream) const {
    return {.table = table(upstream),
            .transform = transform_,
            .logits = logits.read_rows(),
            .gradient = gradient.data.write_rows(),
            .accumulate = gradient.accumulate,
            .bias = (*bias_).read(),
            .first_row = first_row,
            .rows = logits.extents[0]};
  }

  /// Reduces the per-token losses, assigns the optional outputs, and returns the loss, in `into` if
  /// that is given. Later passes compute only gradients.
  BERTH_LAZY array finish(const loss_settings& settings, gradient_buffer into = {}) {
    const array losses = std::exchange(losses_, {});
    if (!into.data)
      into = {per_token_ ? losses : allocate(*place_, dtype::f32, {})};
    else if (per_token_)
      map_into(into.data, formula::add, losses, into.accumulate ? operand(into.data) : 0.0F);
    const array accuracy =
        settings.accuracy != nullptr ? allocate(*place_, dtype::f32, {}) : array{};
    if (!per_token_ || accuracy) {
      launch(*place_, total_loss_kernel{.tokens = losses.elements(),
                                        .losses = losses.read(),
                                        .loss = per_token_ ? nullptr : writing<float>(into.data),
                                        .accumulate = into.accumulate,
                                        .targets = reading<int>(targets_),
                                        .argmax = reading<i64>(argmax_),
                                        .totals = reading<loss_totals>(totals_),
                                        .accuracy = writing<float>(accuracy)});
    }
    if (settings.lse != nullptr) *settings.lse = lse_;
    if (settings.argmax != nullptr) *settings.argmax = argmax_;
    if (settings.accuracy != nullptr) *settings.accuracy = accuracy;
    if (settings.entropy != nullptr) *settings.entropy = entropy_;
    lse_ = argmax_ = entropy_ = {};
    constants_.describes_all = false;
    return into.data;
  }

 private:
  device* place_;
  shape extents_;
  bool per_token_, shift_;
  logit_transform transform_;
  std::shared_ptr<const teacher_side> teacher_;
  i64 rows_ = 0;
  token_table constants_;
  saved class_weight_, token_weight_, loss_scale_, bias_;
  array targets_, selection_, totals_, losses_, lse_, argmax_, entropy_;
};

/// Whether the gradient may be rounded to `type` before the upstream gradient is known. In f16 an
/// unscaled gradient underflows, and no later factor restores it.
inline bool may_round_early(const loss_settings& settings, dtype type) {
  return type != dtype::f16 || (settings.loss_scale && settings.reduce != reduction::none);
}

/// Scales a dense gradient by `upstream`: absent, a scalar or one value per row.
BERTH_LAZY inline void scale_gradient(const array& gradient, const array& upstream) {
  const array factors = as_dense(upstream);
  const bool by_row = factors.elements() != 1;
  const i64 elements = gradient.elements();
  if (factors && elements > 0) {
    // Few enough blocks that a GPU skips a factor of 1 in a single wave.
    const i64 columns = by_row ? gradient.extents[-1] : round_up(divide_up(elements, 1024), 2048);
    launch(gradient.place(), scale_rows_kernel{.data = gradient.write(),
                                               .elements = elements,
                                               .columns = columns,
                                               .factors = reading<float>(factors),
                                               .factor_stride = by_row ? 1 : 0});
  }
}

/// The same, and adds the result to the gradient of `input`.
BERTH_LAZY inline void add_scaled_gradient(gradient_sink& inputs, std::size_t input, array gradient,
                                           const array& upstream) {
  if (!gradient) return;
  scale_gradient(gradient, upstream);
  gradient = reshaped(gradient, inputs.extents(input));
  inputs.add(input, std::move(gradient));
}

/// The bias's gradient is the sum of the rows of the logits' gradient.
inline void add_column_sums(const gradient_buffer& sums, const array& rows) {
  const array ones = filled(rows.place(), rows.type, {1, rows.extents[0]}, 1.0F);
  multiply_into(reshaped(sums.data, {1, rows.extents[1]}), ones, rows, 1, sums.beta());
}

}  // namespace berth::detail
