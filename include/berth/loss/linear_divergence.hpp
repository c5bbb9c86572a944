// Knowledge distillation's loss: the exact KL or Jensen-Shannon divergence between two LM heads,
// without materializing either's logits.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/loss/linear_cross_entropy.hpp>

namespace berth {

/// For designated initializers, which C++ wants in this order. The members that `loss_options` has
/// too mean the same. With a `device_list` for `D`, the biases are sharded.
template <class D>
struct divergence_options {
  /// With the teacher T, the student S and M = beta T + (1 - beta) S, a token's loss is
  /// beta KL(T, M) + (1 - beta) KL(S, M). But 0 means KL(T, S), and 1 means KL(S, T).
  float beta = 0;
  float temperature = 1;  ///< divides both sides' capped logits, and does not scale the loss
  /// The labels' cross-entropy, at a temperature of 1, gets this share, and the divergence the
  /// rest.
  float cross_entropy_share = 0;
  berth::reduction reduction = reduction::mean;
  std::int64_t ignore_index = -100;
  bool shift = false;
  detail::scalar_option<D> n_items{};
  detail::tensor_option<D> token_weight{};
  float softcap = 0, teacher_softcap = 0;
  detail::bias_option<D> bias{}, teacher_bias{};
  detail::scalar_option<D> loss_scale{};
  std::optional<std::int64_t> counted_rows{};
  std::size_t workspace_bytes = 0;
  bool accumulate_into_grad = false;
};

namespace detail {

/// `of` erases a `Head` that takes hidden states of `T` on `D`. Quantized weights and a decoder's
/// `output_head` have rules of their own.
template <class Head, class T, class D>
struct head_rule {};

template <class T, class D>
struct head_rule<tensor<T, D>, T, D> {
  static head_source of(const tensor<T, D>& head) { return access::of(head); }
};

template <class Head, class T, class D>
concept AnyHead = requires(const Head& head) { head_rule<Head, T, D>::of(head); };

template <class Head>
float softcap_of(const Head& head, float option) {
  if constexpr (requires { head.softcap; }) {
    require(head.softcap == 0 || option == 0, "output_head: the model caps its logits at ",
            head.softcap, " already, so give no softcap; to use another, pass head.matrix");
    return head.softcap + option;
  } else {
    return option;
  }
}

template <class D>
loss_options<D> student_options(const divergence_options<D>& from, float softcap) {
  return {.reduction = from.reduction,
          .ignore_index = from.ignore_index,
          .shift = from.shift,
          .n_items = from.n_items,
          .token_weight = from.token_weight,
          .softcap = softcap,
          .bias = from.bias,
          .loss_scale = from.loss_scale,
          .counted_rows = from.counted_rows,
          .workspace_bytes = from.workspace_bytes,
          .accumulate_into_grad = from.accumulate_into_grad};
}

/// `Options` has `beta`, `temperature` and `cross_entropy_share`.
template <class Options>
std::shared_ptr<const teacher_side> teacher_of(const array& hidden, head_source head,
                                               const array& bias, float softcap,
                                               const Options& options) {
  head.origin = nullptr;
  return std::make_shared<const teacher_side>(
      teacher_side{hidden, std::move(head), as_dense(bias), softcap, options.beta,
                   options.temperature, options.cross_entropy_share});
}

template <class Head, class U, class D, class TeacherHead>
loss_settings divergence_settings(const char* name, const Head& head,
                                  const tensor<U, D>& teacher_hidden,
                                  const TeacherHead& teacher_head,
                                  const divergence_options<D>& options) {
  loss_settings settings(name, student_options(options, softcap_of(head, options.softcap)));
  settings.teacher = teacher_of(
      access::of(teacher_hidden).value, head_rule<TeacherHead, U, D>::of(teacher_head),
      options.teacher_bias.data.value, softcap_of(teacher_head, options.teacher_softcap), options);
  return settings;
}

/// The student and the teacher may differ in their element types, but not in their devices.
template <class X, class W, class U, class V, class Y, class... Rest>
struct find_divergence_advice {
  template <class Hidden, class Head>
  static constexpr bool fit = AnyHead<Head, element_of<Hidden>, device_of<Hidden>>;

  using chosen = std::conditional_t<
      Mixed<X, W, U, V, Y, Rest...>, misplacement<X, W, U, V, Y, Rest...>,
      std::conditional_t<!fit<X, W>, advice_for<true, X, W>,
                         std::conditional_t<!fit<U, V>, advice_for<true, U, V>,
                                            advice_for<Index<element_of<Y>>, Y>>>>;
};

template <class... A>
using divergence_advice = typename find_divergence_advice<A...>::chosen::type;

}  // namespace detail

/// The divergence between the softmax of `hidden` [..., H] times the transpose of `head`
/// [vocabulary, H], and the teacher's likewise, whose H and element type may differ. The labels say
/// which tokens count. A head is a tensor, a `weight`, a `quantized` or an `output_head`. The
/// teacher gets no gradient. Does not wait.
template <Floating T, Floating U, Index L, Device D, detail::AnyHead<T, D> Head,
          detail::AnyHead<U, D> TeacherHead>
tensor<float, D> linear_divergence(const tensor<T, D>& hidden, const Head& head,
                                   const tensor<U, D>& teacher_hidden,
                                   const TeacherHead& teacher_head, const tensor<L, D>& labels,
                                   const divergence_options<D>& options = {}) {
  using namespace detail;
  return access::make<float, D>(fused_loss(
      access::of(hidden), head_rule<Head, T, D>::of(head), access::of(labels).value,
      divergence_settings("linear_divergence", head, teacher_hidden, teacher_head, options)));
}

/// The same without a graph: writes the loss and the student's gradients into `buffers`.
template <Floating T, Floating U, Index L, Device D, detail::AnyHead<T, D> Head,
          detail::AnyHead<U, D> TeacherHead>
void linear_divergence_into(const tensor<T, D>& hidden, const Head& head,
                            const tensor<U, D>& teacher_hidden, const TeacherHead& teacher_head,
                            const tensor<L, D>& labels, const loss_buffers<T, D>& buffers,
                            const divergence_options<D>& options = {}) {
  using namespace detail;
  fused_loss_buffers(
      access::of(hidden).value, head_rule<Head, T, D>::of(head), access::of(labels).value,
      buffers.loss.data, gradients_in(buffers),
      divergence_settings("linear_divergence_into", head, teacher_hidden, teacher_head, options));
}

template <Tensor X, class W, class U, class V, class Y,
          class Options = divergence_options<detail::device_of<X>>,
          class Fix = detail::divergence_advice<X, W, U, V, Y, Options>>
void linear_divergence(const X&, const W&, const U&, const V&, const Y&,
                       const Options& = {}) = delete;

template <Tensor X, class W, class U, class V, class Y,
          class Buffers = loss_buffers<typename X::value_type, detail::device_of<X>>,
          class Options = divergence_options<detail::device_of<X>>,
          class Fix = detail::divergence_advice<X, W, U, V, Y, Buffers, Options>>
void linear_divergence_into(const X&, const W&, const U&, const V&, const Y&, const Buffers&,
                            const Options& = {}) = delete;

}  // namespace berth
