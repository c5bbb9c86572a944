// The linear layer as one node of the graph.
#pragma once

#include <berth/backend/kernels/layers.hpp>
#include <berth/backend/multiply.hpp>
#include <berth/backend/reduce.hpp>
#include <berth/nn/linear.hpp>
#include <berth/tensor/graph.hpp>

namespace berth::detail {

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

BERTH_OUT_OF_LINE variable linear_variable(const variable& input, const weight_data& weight,
                                           const variable& bias, const adapter_reference& given,
                                           const array& keys, const variable* gated) {
  const variable up = gated != nullptr ? *gated : variable{};
  const shape size = weight.extents();
  require(input.value.rank() >= 1 && size.rank() == 2 && input.value.extents[-1] == size[1],
          "linear: an input of shape ", input.value.extents, " does not fit a weight of shape ",
          size, ", which is [out, in]");
  require(!bias || bias.value.extents == shape{size[0]}, "linear: the bias has shape ",
          bias.value.extents, ", not [", size[0], "]");
  adapter_data adapter;
  if (given.a != nullptr && adapters_on())
    adapter = {*given.a, *given.b, given.scale, {keys ? given.dropout : 0, given.seed, keys}};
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

}  // namespace berth::detail
