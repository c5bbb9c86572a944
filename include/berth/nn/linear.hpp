// The linear layer, with a plain or quantized weight and an optional LoRA adapter.
#pragma once

#include <berth/nn/dropout.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/quant/weight.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>

#include <cmath>

namespace berth {

/// Adds `scale * b * a * dropout(x)` to a layer's result. It is kept in float whatever the layer's
/// type.
template <class D>
struct lora {
  BOOST_HANA_DEFINE_STRUCT(lora, (tensor<float, D>, a),  ///< [rank, in]
                           (tensor<float, D>, b),        ///< [out, rank]
                           (float, scale), (float, dropout),
                           (std::uint64_t,
                            seed));  ///< tells this layer's dropout masks from others'
};

namespace detail {

BERTH_SHARED inline bool& adapters_on() {
  thread_local bool on = true;
  return on;
}

struct adapter_data {
  variable a{}, b{};
  float scale = 0;
  dropout_mask mask{};
};

/// What a linear layer's backward pass needs, and that pass.
struct linear_backward {
  enum input : std::uint8_t { of_x, of_weight, of_bias, of_a, of_b, of_up };

  saved x, gate, up, plain, a, b;
  decltype(weight_data::packed) packed;
  array reduced;
  float scale;
  dropout_mask mask;

  void operator()(const array& gradient, gradient_sink& inputs) {
    const array dy = as_rows(gradient);
    const auto add_product = [&](input to, const array& left, const array& right, float alpha = 1) {
      if (!inputs.wants(to)) return;
      const gradient_buffer sum = inputs.buffer(to);
      multiply_into(reshaped(sum.data, {left.extents[0], right.extents[1]}), left, right, alpha,
                    sum.beta());
    };
    const array d_reduced = reduced ? multiply(dy, *b, scale) : array{};
    if (reduced) add_product(of_b, transposed(dy), reduced, scale);
    if (inputs.wants(of_bias)) inputs.add(of_bias, sum_to(dy, inputs.extents(of_bias)));
    array values = *x;
    if (*gate)
      values = through_gate(dy, d_reduced, inputs);
    else if (inputs.wants(of_x))
      input_gradient(inputs.buffer(of_x), dy, d_reduced);
    if (reduced && inputs.wants(of_a)) add_product(of_a, transposed(d_reduced), mask(values));
    add_product(of_weight, transposed(dy), values);
  }

  void input_gradient(const gradient_buffer& sum, const array& dy, const array& d_reduced) const {
    const array matrix = weight_data{*plain, packed}.values(dy.type);
    const array dx = reshaped(sum.data, {dy.extents[0], matrix.extents[1]});
    if (d_reduced && mask.probability == 0)
      multiply_into(dx, d_reduced, *a, 1, sum.beta());
    else if (d_reduced)
      map_into(dx, formula::add, mask(multiply(d_reduced, *a)),
               sum.accumulate ? operand(dx) : 0.0F);
    multiply_into(dx, dy, matrix, 1, sum.accumulate || d_reduced ? 1 : 0);
  }

  /// Gives gate and up their gradients, and returns swiglu(gate, up), which was not kept.
  array through_gate(const array& dy, const array& d_reduced, gradient_sink& inputs) {
    if (!inputs.wants(of_x) && !inputs.wants(of_up))
      return as_rows(map(formula::swiglu, *gate, *up));
    const array g = gate.take();
    const array u = up.take();
    const array dx = allocate_like(g);
    input_gradient({dx}, dy, d_reduced);
    array d_gate = g.exclusive() ? g : allocate_like(g);
    array d_up = u.exclusive() ? u : allocate_like(u);
    const bool needed = inputs.wants(of_weight) || inputs.wants(of_a);
    launch(g.place(), swiglu_backward_kernel{{},
                                             g.read(),
                                             u.read(),
                                             dx.read(),
                                             d_gate.write(),
                                             d_up.write(),
                                             needed ? dx.write() : view{},
                                             g.elements()});
    inputs.add(of_x, std::move(d_gate));
    inputs.add(of_up, std::move(d_up));
    return as_rows(dx);
  }
};

/// x W' + bias + the adapter's term, as one node, so that every product adds into the same output.
/// x is `input`, or with `up` it is swiglu(input, up).
[[gnu::noinline]] inline variable linear_variable(const variable& input, const weight_data& weight,
                                                  const variable& bias, adapter_data adapter,
                                                  const variable& up = {}) {
  const shape size = weight.extents();
  require(input.value.rank() >= 1 && size.rank() == 2 && input.value.extents[-1] == size[1],
          "linear: an input of shape ", input.value.extents, " does not fit a weight of shape ",
          size, ", which is [out, in]");
  require(!bias || bias.value.extents == shape{size[0]}, "linear: the bias has shape ",
          bias.value.extents, ", not [", size[0], "]");
  if (!adapters_on()) adapter = {};
  require(!up || up.value.extents == input.value.extents, "linear: the gate has shape ",
          input.value.extents, ", but what it gates has ", up.value.extents);
  const array x = as_rows(up ? map(formula::swiglu, input.value, up.value) : input.value);
  const array y = allocate(x.place(), x.type, {x.extents[0], size[0]});
  array a, b, reduced;
  // The small terms come first: the large GEMM then hides the cost of reading them back.
  if (bias) assign(y, bias.value);
  if (adapter.a) {
    const shape& down = adapter.a.value.extents;
    require(down.rank() == 2 && down[1] == size[1] &&
                adapter.b.value.extents == shape{size[0], down[0]},
            "linear: an adapter of shapes ", down, " and ", adapter.b.value.extents,
            " does not fit a weight of shape ", size);
    a = as_type(adapter.a.value, x.type);
    b = as_type(adapter.b.value, x.type);
    reduced = multiply(adapter.mask(x), transposed(a));
    multiply_into(y, reduced, transposed(b), adapter.scale, bias ? 1 : 0);
  }
  multiply_into(y, x, transposed(weight.values(x.type)), 1, bias || a ? 1 : 0);

  const bool keeps_x = !up && (weight.plain.tracked() || adapter.a.tracked());
  return record("linear", reshaped(y, appended(leading(input.value.extents), {size[0]})),
                {input.origin, weight.plain.origin, bias.origin, adapter.a.origin, adapter.b.origin,
                 up.origin},
                linear_backward{keeps_x ? x : array{}, up ? as_dense(input.value) : array{},
                                as_dense(up.value), weight.plain.value, a, b, weight.packed,
                                reduced, adapter.scale, adapter.mask});
}

}  // namespace detail

/// While one exists, this thread's linear layers leave their adapters out.
class [[nodiscard]] without_adapters {
 public:
  without_adapters() = default;
  without_adapters(const without_adapters&) = delete;
  without_adapters& operator=(const without_adapters&) = delete;
  ~without_adapters() { detail::adapters_on() = before_; }

 private:
  bool before_ = std::exchange(detail::adapters_on(), false);
};

template <class T, class D>
struct linear {
  BOOST_HANA_DEFINE_STRUCT(linear, (berth::weight<T, D>, weight),  ///< [out, in]
                           (tensor<T, D>, bias),                   ///< [out], or without a value
                           (std::optional<lora<D>>, adapter));

  /// [..., in] to [..., out]. The adapter drops out only if `keys` are given, one for each row of
  /// `x`: a row's mask depends on its key, and so not on how a batch is split.
  tensor<T, D> operator()(const tensor<T, D>& x, const tensor<std::int64_t, D>& keys = {}) const {
    return apply(x, {}, keys);
  }

  /// The layer applied to `swiglu(gate, up)`. That product is not kept for the backward pass, which
  /// computes it again along with its gradient.
  tensor<T, D> gated(const tensor<T, D>& gate, const tensor<T, D>& up,
                     const tensor<std::int64_t, D>& keys = {}) const {
    return apply(gate, detail::access::of(up), keys);
  }

  template <class... X, class Fix = detail::advice<X..., D>>
  void operator()(const X&...) const = delete;
  template <class... X, class Fix = detail::advice<X..., D>>
  void gated(const X&...) const = delete;

 private:
  tensor<T, D> apply(const tensor<T, D>& x, const detail::variable& up,
                     const tensor<std::int64_t, D>& keys) const {
    using detail::access;
    detail::adapter_data extra;
    if (adapter) {
      extra = {access::of(adapter->a),
               access::of(adapter->b),
               adapter->scale,
               {keys.has_value() ? adapter->dropout : 0, adapter->seed, access::raw(keys).value}};
    }
    return access::make<T, D>(detail::linear_variable(access::of(x), access::of(weight),
                                                      access::raw(bias), std::move(extra), up));
  }
};

/// A trainable layer with a bias, initialised as PyTorch's is.
template <Floating T, Device D>
linear<T, D> make_linear(std::int64_t in, std::int64_t out, std::uint64_t seed) {
  const float bound = 1 / std::sqrt(static_cast<float>(in));
  return {trainable(random_uniform<T, D>({out, in}, seed, -bound, bound)),
          trainable(random_uniform<T, D>({out}, ~seed, -bound, bound)),
          {}};
}

/// A trainable adapter for an [out, in] weight, initialised as PEFT's is: it starts as no change.
template <Device D>
lora<D> make_lora(const shape& weight, std::int64_t rank, float scale, std::uint64_t seed,
                  float dropout = 0) {
  detail::require(rank >= 1, "make_lora: the rank is ", rank, ", not at least 1");
  const float bound = 1 / std::sqrt(static_cast<float>(weight[1]));
  return {trainable(random_uniform<float, D>({rank, weight[1]}, seed, -bound, bound)),
          trainable(zeros<float, D>({weight[0], rank})), scale, dropout, seed};
}

}  // namespace berth
