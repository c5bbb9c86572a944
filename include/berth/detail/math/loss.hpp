// The formulas of the cross-entropy, shared by every path on both back ends.
#pragma once

#include <berth/detail/math/pack.hpp>
#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

/// Finite, so that a run of -inf merges without NaN.
inline constexpr float lowest_logit = -0x1.fffffep127F;

/// From a raw logit, bias included, to the final one. A -inf stays -inf and gets no gradient.
struct logit_transform {
  float scale = 1;
  float softcap = 0;  ///< 0 for none

  BERTH_HOST_DEVICE bool identity() const { return scale == 1 && softcap == 0; }

  template <int Width>
  BERTH_HOST_DEVICE pack<float, Width> operator()(const pack<float, Width>& raw) const {
    const float cap = softcap;
    const float inner = cap == 0 ? scale : scale / cap;
    if (cap == 0) return each([inner](float x) { return pick(x == -infinity, x, x * inner); }, raw);
    return each(
        [inner, cap](float x) {
          return pick(x == -infinity, x, cap * hyperbolic_tangent(x * inner));
        },
        raw);
  }

  /// Back-propagates the gradient of the final logits `z` to the raw ones.
  template <int Width>
  BERTH_HOST_DEVICE pack<float, Width> chain(const pack<float, Width>& gradient,
                                             const pack<float, Width>& z) const {
    const float factor = scale;
    const float inverse = softcap == 0 ? 0 : 1 / softcap;
    return each(
        [factor, inverse](float g, float x) {
          const float ratio = x * inverse;
          return pick(x == -infinity, 0.0F, g * factor * (1 - ratio * ratio));
        },
        gradient, z);
  }
};

/// Online-softmax statistics of part of a row's final logits.
struct row_summary {
  float max = lowest_logit;
  float sum = 0;            ///< of exp(z - max)
  float smoothing_sum = 0;  ///< of class weight * (z - the label's z), for label smoothing
  int argmax = 0;
};

struct merge_summaries {
  BERTH_HOST_DEVICE row_summary operator()(const row_summary& a, const row_summary& b) const {
    const float max = larger(a.max, b.max);
    const int argmax =
        a.max == b.max ? smaller(a.argmax, b.argmax) : (a.max > b.max ? a.argmax : b.argmax);
    return {max, a.sum * fast_exponential(a.max - max) + b.sum * fast_exponential(b.max - max),
            a.smoothing_sum + b.smoothing_sum, argmax};
  }
};

/// A row's statistics for one vocabulary shard, or merged over all. On the epilogue path, `max` is
/// the offset, and `sum` excludes the label.
struct shard_summary : row_summary {
  float label_logit = 0;  ///< 0 from a shard without the label
  float weight = 0;  ///< of a shard's classes; its `smoothing_sum` is measured from its own `max`
  float moment = 0;  ///< `exponential_moment` of its logits, for the entropy
};

/// On the epilogue path: -log p[label], if the other logits' sum of exp(z - offset) is `others`,
/// and the offset lies `moved` above the label's logit.
BERTH_HOST_DEVICE inline float nll_from(float others, float moved) {
  return moved == 0 ? log1pf(others) : moved + logf(exponential(-moved) + others);
}

template <int Width>
BERTH_HOST_DEVICE float exponential_sum(const pack<float, Width>& z, float max) {
  return total(each([max](float x) { return fast_exponential(x - max); }, z));
}

/// The sum of (z - max) exp(z - max), to which a logit of -inf adds nothing.
template <int Width>
BERTH_HOST_DEVICE float exponential_moment(const pack<float, Width>& z, float max) {
  return total(each(
      [max](float x) { return pick(x == -infinity, 0.0F, (x - max) * fast_exponential(x - max)); },
      z));
}

BERTH_HOST_DEVICE inline float entropy_of(const row_summary& row, float moment) {
  return logf(row.sum) - moment / row.sum;
}

/// The label-smoothing sum. Subtracting the label's logit avoids cancellation under a large offset.
template <int Width>
BERTH_HOST_DEVICE float smoothing_sum_of(const pack<float, Width>& z,
                                         const pack<float, Width>& class_weights,
                                         float label_logit) {
  const float anchor = is_finite(label_logit) ? label_logit : 0;
  return total(each([anchor](float x, float w) { return pick(w == 0, 0.0F, w * (x - anchor)); }, z,
                    class_weights));
}

/// The gradient by final logit j is `probability * p[j] - label * (j is the label) - uniform *
/// class weight[j]`.
struct row_gradient {
  float probability = 0, label = 0, uniform = 0;
  float excess = 0;  ///< probability - label, without cancellation
};

/// The gradient by a pack of final logits whose lane `label_lane` is the label's, if any.
template <int Width>
BERTH_HOST_DEVICE pack<float, Width> softmax_gradient(const pack<float, Width>& z, int label_lane,
                                                      const row_summary& row,
                                                      const row_gradient& slope) {
  const float max = row.max;
  const float factor = slope.probability / row.sum;
  const float label = slope.label;
  return generate<Width>([&](int lane) {
    return fast_exponential(z[lane] - max) * factor - pick(lane == label_lane, label, 0.0F);
  });
}

/// Batch-wide terms of each token's loss.
struct loss_totals {
  float entropy_factor;  ///< 1 / divisor of the cross-entropy term, or 0 if nothing counts
  float z_factor;        ///< the same for the z-loss term
  float class_total;     ///< the sum of all class weights
  float counted;
};

/// One counted token's loss, as a function of its logits.
struct token_formula {
  float label_weight;    ///< of -log p[label]
  float uniform_weight;  ///< of the sum over j of class weight[j] * -log p[j]
  float z_weight;        ///< of lse^2
  float class_total;

  BERTH_HOST_DEVICE token_formula(const loss_totals& totals, float token_weight, float class_weight,
                                  float smoothing, float z_loss, i64 vocabulary)
      : label_weight(token_weight * totals.entropy_factor * (1 - smoothing) * class_weight),
        uniform_weight(token_weight * totals.entropy_factor * smoothing /
                       static_cast<float>(vocabulary)),
        z_weight(token_weight * totals.z_factor * z_loss),
        class_total(totals.class_total) {}

  /// `nll` is -log p[label].
  BERTH_HOST_DEVICE float loss(float nll, float lse, float smoothing_sum) const {
    float value = label_weight * nll;
    if (uniform_weight != 0) value += uniform_weight * (class_total * nll - smoothing_sum);
    return z_weight != 0 ? value + z_weight * lse * lse : value;
  }

  BERTH_HOST_DEVICE row_gradient slope(float upstream, float lse) const {
    const float excess = upstream * (uniform_weight * class_total + 2 * z_weight * lse);
    return {upstream * label_weight + excess, upstream * label_weight, upstream * uniform_weight,
            excess};
  }
};

}  // namespace berth::detail
