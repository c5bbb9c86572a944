// The KL and Jensen-Shannon divergences, class by class.
#pragma once

#include <berth/detail/math/loss.hpp>

namespace berth::detail {

/// The divergence is the sum of `loss` over the classes. Its gradient by the student's logit j is
/// `pull[j] - student[j] * the sum of pull`.
template <int Width>
struct divergence_terms {
  pack<float, Width> student, loss, pull;
};

/// `s` and `t` are the student's and the teacher's log-probabilities. No term of the loss is
/// negative, so errors in the two normalizers enter only squared.
template <int Width>
BERTH_HOST_DEVICE divergence_terms<Width> divergence_of(float beta, const pack<float, Width>& s,
                                                        const pack<float, Width>& t) {
  const auto gap = each([](float x, float y) { return pick(x == y, 0.0F, y - x); }, s, t);
  // The smaller probability is a multiple of the larger, which keeps their difference accurate.
  const auto top = each([](float x, float y) { return fast_exponential(larger(x, y)); }, s, t);
  const auto ratio = each([](float d) { return fast_exponential(-fabsf(d)); }, gap);
  const auto student =
      each([](float d, float p, float r) { return p * pick(d > 0, r, 1.0F); }, gap, top, ratio);
  const auto teacher =
      each([](float d, float p, float r) { return p * pick(d > 0, 1.0F, r); }, gap, top, ratio);
  const auto times = [](float p, float log_ratio) { return pick(p == 0, 0.0F, p * log_ratio); };
  if (beta == 0) {
    const auto pull = each([](float p, float q) { return p - q; }, student, teacher);
    return {student, each(add_values{}, each(times, teacher, gap), pull), pull};
  }
  if (beta == 1) {
    const auto pull = each([times](float p, float d) { return times(p, -d); }, student, gap);
    return {student,
            each([](float x, float p, float q) { return x + (q - p); }, pull, student, teacher),
            pull};
  }
  // log(the larger probability / the mixture's)
  const auto lead = each(
      [beta](float d, float r) {
        const float weight = pick(d > 0, beta, 1 - beta);
        return -logarithm(weight + (1 - weight) * r);
      },
      gap, ratio);
  const auto pull =
      each([beta, times](float p, float x,
                         float d) { return (1 - beta) * times(p, x - larger(d, 0.0F)); },
           student, lead, gap);
  const auto rest = each(
      [beta, times](float q, float x, float d) { return beta * times(q, x + smaller(d, 0.0F)); },
      teacher, lead, gap);
  return {student, each(add_values{}, pull, rest), pull};
}

}  // namespace berth::detail
