// Checks of a loss's options and buffers.
#pragma once

#include <berth/detail/backend/array.hpp>
#include <berth/detail/backend/copy.hpp>
#include <berth/detail/math/scalar.hpp>
#include <berth/loss/detail/erased.hpp>

#include <limits>

namespace berth::detail {

/// `own_classes` are fewer than the vocabulary where that is split.
inline void check_settings(const loss_settings& settings, const shape& input, const shape& labels,
                           i64 vocabulary, i64 own_classes) {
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
}

/// Checks the caller's buffers, and returns them with the input's gradient as rows.
inline loss_gradients checked_buffers(const loss_settings& settings, loss_gradients buffers,
                                      const array& loss, const shape& input, const shape& weight) {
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

}  // namespace berth::detail
