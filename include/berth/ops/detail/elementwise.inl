// Element-wise operations on variables, and the derivative of each formula.
#pragma once

#include <berth/detail/backend/reduce.hpp>
#include <berth/ops/detail/elementwise.hpp>
#include <berth/tensor/detail/graph.hpp>
#include <berth/tensor/detail/shard_watch.hpp>

namespace berth::detail {

/// An operand that is saved for backward.
class saved_term {
 public:
  saved_term(const term& from, bool needed)
      : value_(needed && from.data != nullptr ? from.data->value : array{}), number_(from.number) {}
  operator operand() const { return *value_ ? operand(*value_) : number_; }

 private:
  saved value_;
  operand number_;
};

/// As in PyTorch, a^0 has no slope in a, and 0^b none in b unless b is negative.
inline array power_derivative(bool of_base, const array& g, const operand& a, const operand& b) {
  const array slope = allocate(g.place(), dtype::f32, g.extents);
  if (of_base && b.source == nullptr) {
    map_into(slope, formula::power, a, b.real == 0 ? 0.0F : b.real - 1);
  } else if (of_base) {
    map_into(slope, formula::subtract, b, 1.0F);
    map_into(slope, formula::select, b, slope, 0.0F);
    map_into(slope, formula::power, a, slope);
  } else {
    const array factor = allocate_like(slope);
    map_into(factor, formula::less, b, 0.0F);
    map_into(slope, formula::select, a, a, 1.0F);
    map_into(factor, formula::select, factor, a, slope);
    map_into(factor, formula::log, factor);
    map_into(slope, formula::power, a, b);
    map_into(slope, formula::multiply, slope, factor);
  }
  if (of_base) map_into(slope, formula::multiply, slope, b);
  map_into(slope, formula::multiply, slope, g);
  return slope;
}

/// The gradient of operand `input` of `which`, before it is summed over broadcast axes.
inline array derivative(formula which, std::size_t input, const array& g, const operand& a,
                        const operand& b, const operand& c, const array& y) {
  const bool first = input == 0;
  switch (which) {
    case formula::subtract: return first ? g : map(formula::multiply, g, -1.0F);
    case formula::multiply: return map(formula::multiply, g, first ? b : a);
    case formula::divide:
      return first ? map(formula::divide, g, b) : map(formula::divisor_gradient, g, a, b);
    case formula::minimum: return map(formula::smaller_gradient, g, first ? a : b, first ? b : a);
    case formula::maximum: return map(formula::smaller_gradient, g, first ? b : a, first ? a : b);
    case formula::absolute: return map(formula::absolute_gradient, g, a);
    case formula::exp: return map(formula::multiply, g, y);
    case formula::log: return map(formula::divide, g, a);
    case formula::sqrt: return map(formula::sqrt_gradient, g, y);
    case formula::rsqrt: return map(formula::rsqrt_gradient, g, y);
    case formula::tanh: return map(formula::tanh_gradient, g, y);
    case formula::sigmoid: return map(formula::sigmoid_gradient, g, y);
    case formula::relu: return map(formula::relu_gradient, g, y);
    case formula::gelu: return map(formula::gelu_gradient, g, a);
    case formula::gelu_tanh: return map(formula::gelu_tanh_gradient, g, a);
    case formula::silu: return map(formula::swiglu_gradient, g, a, 1.0F);
    case formula::swiglu: {
      if (first) return map(formula::swiglu_gradient, g, a, b);
      array out = allocate_like(g);
      map_into(out, formula::swiglu, a, g);
      return out;
    }
    case formula::select: {
      array out = allocate_like(g);
      map_into(out, formula::select, a, input == 1 ? g : operand(0.0F),
               input == 1 ? operand(0.0F) : g);
      return out;
    }
    case formula::clamp: {
      const array scratch = allocate(g.place(), dtype::f32, g.extents);
      map_into(scratch, formula::clamp, a, b, c);
      map_into(scratch, formula::equal, scratch, a);
      return map(formula::select, scratch, g, 0.0F);
    }
    case formula::power: return power_derivative(first, g, a, b);
    default: return g;  // copy and add
  }
}

BERTH_OUT_OF_LINE variable elementwise(const char* name, formula which, dtype type, const term& a,
                                       const term& b, const term& c) {
  shape extents;
  device* place = nullptr;
  for (const term* input : {&a, &b, &c}) {
    if (input->data == nullptr) continue;
    extents = broadcast(name, extents, input->data->value.extents);
    place = &input->data->value.place();
  }
  array y = allocate(*place, type, extents);
  map_into(y, which, a.get(), b.get(), c.get());
  if (shard_watch* watch = shard_watch::current()) {
    for (const term* input : {&a, &b, &c}) {
      if (input->data != nullptr) watch->record_map(y, input->data->value);
    }
  }
  if (!a.origin() && !b.origin() && !c.origin()) return record(name, y, {}, nullptr);

  // Save only what the requested gradients need.
  const bool by_result = which == formula::exp || which == formula::sqrt ||
                         which == formula::rsqrt || which == formula::tanh ||
                         which == formula::sigmoid || which == formula::relu;
  const bool by_inputs =
      !by_result && which != formula::copy && which != formula::add && which != formula::subtract;
  const bool linear_in_a = which == formula::multiply || which == formula::divide;
  return record(
      name, y, {which == formula::select ? nullptr : a.origin(), b.origin(), c.origin()},
      [which, first = saved_term(a, by_inputs && (!linear_in_a || b.tracked())),
       second = saved_term(
           b, by_inputs && which != formula::select && (which != formula::multiply || a.tracked())),
       third = saved_term(c, false),
       result = saved(by_result ? y : array{})](const array& gradient, gradient_sink& inputs) {
        for (std::size_t i = 0; i < 3; ++i) {
          if (!inputs.wants(i)) continue;
          // Widen a gradient that is summed over broadcast axes, since its terms could overflow
          // f16.
          const bool widen = inputs.extents(i) != gradient.extents && which != formula::add;
          const array g = widen ? as_type(gradient, dtype::f32) : gradient;
          inputs.add(
              i, sum_to(derivative(which, i, g, first, second, third, *result), inputs.extents(i)));
        }
      });
}

BERTH_OUT_OF_LINE bool updates_in_place(const variable& x, const shape& extents) {
  return current_grad_mode() == grad_mode::update && x.origin && x.origin->leaf &&
         x.value.extents == extents;
}

}  // namespace berth::detail
