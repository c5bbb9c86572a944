// The split losses behind the signatures of the plain ones, so that the same checks serve.
#pragma once

#include <berth/parallel/split_loss.hpp>

#include <loss/fixture.hpp>

namespace testing::losses {

/// The plain operands are on `Home`. Without `sizes`, the shards are even.
template <class T, class Home, class... More>
struct split_calls final : loss_calls<T, Home> {
  using values = tensor<T, Home>;
  using indices = tensor<std::int64_t, Home>;
  using access = detail::access;
  template <class U>
  using copies = replicated<U, Home, More...>;

  std::vector<std::int64_t> sizes;

  explicit split_calls(std::vector<std::int64_t> given = {}) : sizes(std::move(given)) {}

  tensor<float, Home> loss(const values& input, const values& weight, const indices& labels,
                           const loss_options<Home>& options, bool log_probs) const override {
    const spread_options all(*this, options);
    if (!weight.has_value())
      return sum_on<Home>(cross_entropy(cut(input, -1), copied(labels), all.options));
    return sum_on<Home>(
        log_probs
            ? token_log_probs(copied(input), cut(weight, 0), copied(labels), all.options)
            : linear_cross_entropy(copied(input), cut(weight, 0), copied(labels), all.options));
  }

  void into(const values& input, const values& weight, const indices& labels,
            const loss_buffers<T, Home>& to, const loss_options<Home>& options) const override {
    const no_grad off;
    const spread_options all(*this, options);
    const auto loss = plain(to.loss.data), d_weight = plain(to.d_weight.data),
               d_bias = plain(to.d_bias.data);
    const auto d_input = access::make<T, Home>(to.d_input.data);
    // Every term starts as what the buffer holds, which is NaN.
    const auto terms = [](const auto& x) {
      return as_partial(clone(x), clone(transfer<More>(x))...);
    };
    const auto finish = [&](const auto& buffers) {
      transfer(sum_on<Home>(buffers.loss), loss);
      if (d_weight.has_value()) transfer(join_on<Home>(buffers.d_weight), d_weight);
      if (d_bias.has_value()) transfer(join_on<Home>(buffers.d_bias), d_bias);
    };
    const auto upstream = copied(plain(to.upstream.data));
    if (weight.has_value()) {
      const spread_loss_buffers<partial<T, Home, More...>, Home, More...> buffers{
          terms(loss), terms(d_input), cut(d_weight, 0), cut(d_bias, 0), upstream};
      linear_cross_entropy_into(copied(input), cut(weight, 0), copied(labels), buffers,
                                all.options);
      transfer(sum_on<Home>(buffers.d_input), d_input);
      return finish(buffers);
    }
    const spread_loss_buffers<sharded<T, Home, More...>, Home, More...> buffers{
        terms(loss), cut(d_input, -1), {}, cut(d_bias, 0), upstream};
    cross_entropy_into(cut(input, -1), copied(labels), buffers, all.options);
    transfer(join_on<Home>(buffers.d_input), d_input);
    finish(buffers);
  }

 private:
  static tensor<float, Home> plain(const detail::variable& x) {
    return access::make<float, Home>(x);
  }

  template <class U>
  static copies<U> copied(const tensor<U, Home>& x) {
    return x.has_value() ? replicate<Home, More...>(x) : copies<U>{};
  }

  template <class U>
  sharded<U, Home, More...> cut(const tensor<U, Home>& x, int axis) const {
    return x.has_value() ? shard<Home, More...>(x, axis, sizes) : sharded<U, Home, More...>{};
  }

  /// At its end, the last device's outputs go to the plain options' targets.
  struct spread_options {
    spread_options(const split_calls& calls, const loss_options<Home>& plain_options)
        : from(plain_options),
          options{.reduction = from.reduction,
                  .ignore_index = from.ignore_index,
                  .shift = from.shift,
                  .label_smoothing = from.label_smoothing,
                  .class_weight = copied(plain(from.class_weight.data)),
                  .token_weight = copied(plain(from.token_weight.data)),
                  .z_loss = from.z_loss,
                  .logit_scale = from.logit_scale,
                  .softcap = from.softcap,
                  .bias = calls.cut(plain(from.bias.data), 0),
                  .counted_rows = from.counted_rows,
                  .workspace_bytes = from.workspace_bytes,
                  .path = from.path} {
      options.n_items.host = from.n_items.host;
      options.loss_scale.host = from.loss_scale.host;
      if (from.n_items.stored)
        options.n_items = copied(access::make<std::int64_t, Home>(from.n_items.stored));
      if (from.lse.data == nullptr) return;
      options.lse = lse;
      options.argmax = argmax;
      options.accuracy = accuracy;
    }
    spread_options(const spread_options&) = delete;
    spread_options& operator=(const spread_options&) = delete;

    ~spread_options() {
      using last = std::tuple_element_t<sizeof...(More), std::tuple<Home, More...>>;
      if (!lse.has_value()) return;
      *from.lse.data = access::of(transfer<Home>(join_on<last>(lse)));
      *from.argmax.data = access::of(transfer<Home>(join_on<last>(argmax)));
      *from.accuracy.data = access::of(transfer<Home>(join_on<last>(accuracy)));
    }

    const loss_options<Home>& from;
    mutable copies<float> lse, accuracy;
    mutable copies<std::int64_t> argmax;
    loss_options<device_list<Home, More...>> options;
  };
};

template <class T, template <int> class Tag>
using on_eight = split_calls<T, Tag<0>, Tag<1>, Tag<2>, Tag<3>, Tag<4>, Tag<5>, Tag<6>, Tag<7>>;

/// A row for each class as its label, so that every shard's edges have one.
inline loss_case each_label(std::int64_t vocabulary, bool fused, double spread = 2) {
  loss_case c;
  c.length = c.vocabulary = vocabulary;
  c.depth = fused ? 8 : 0;
  const auto wavy = [](std::int64_t count, double size) {
    numbers values;
    for (std::int64_t i = 0; i < count; ++i)
      values.push_back(std::round(size * 8 * std::sin(static_cast<double>(i * i + count) + size)) /
                       8);
    return values;
  };
  c.input = wavy(vocabulary * (fused ? 8 : vocabulary), spread);
  if (fused) c.weight = wavy(vocabulary * 8, 1);
  for (std::int64_t label = 0; label < vocabulary; ++label) c.labels.push_back(label);
  return c;
}

template <class D>
void check_against_whole(const loss_calls<float, D>& calls, const loss_case& c,
                         const loss_route& route) {
  const loss_result want = run_loss<float, D>(c, route), got = run_loss(c, route, calls);
  for (const auto part : {&loss_result::loss, &loss_result::d_input, &loss_result::d_weight,
                          &loss_result::d_bias, &loss_result::lse})
    CHECK(largest_error(got.*part, want.*part) <= 1e-5 * largest_finite(want.*part));
  CHECK(got.argmax == want.argmax);
  CHECK(got.accuracy == want.accuracy);
}

/// Labels at every edge, shards that are all -inf, and rows that overflow.
template <class D>
void check_edges(const loss_calls<float, D>& calls, std::int64_t vocabulary) {
  for (const bool fused : {false, true}) {
    INFO("a vocabulary of ", vocabulary, fused ? ", fused" : "");
    loss_case c = each_label(vocabulary, fused);
    for (const bool graph_free : {false, true}) {
      check_against_whole(
          calls, c, {.path = loss_path::row_pass, .describe = true, .graph_free = graph_free});
      if (!fused) continue;
      for (const double spread : {2, 40})
        check_against_whole(calls, each_label(vocabulary, true, spread),
                            {.path = loss_path::epilogue, .graph_free = graph_free});
    }
    if (fused) {
      for (const loss_path path : {loss_path::row_pass, loss_path::epilogue})
        check_against_whole(calls, c, {.path = path, .workspace_bytes = 900});
    }
    c.bias.assign(static_cast<std::size_t>(vocabulary), -HUGE_VAL);
    const std::int64_t open = (vocabulary + 3) / 4;
    std::fill_n(c.bias.end() - open, open, 0.5);
    for (std::int64_t& label : c.labels) label = vocabulary - 1 - label % open;
    check_against_whole(calls, c, {.describe = true});
  }
}

}  // namespace testing::losses
