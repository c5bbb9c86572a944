// Reductions and their gradients.
#pragma once

#include <berth/detail/backend/kernels/reduce.hpp>
#include <berth/detail/backend/reduce.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/tensor/detail/graph.hpp>
#include <berth/tensor/detail/shard_watch.hpp>

#include <bit>

namespace berth::detail {

/// The number of elements that are reduced to one.
inline i64 reduced_count(const shape& extents, axis_set chosen) {
  return without(extents, {~chosen.bits}).elements();
}

/// Reduces the `chosen` axes, which keep an extent of 1. Only the last step rounds to `type`.
inline array reduce_over(array x, reducer which, axis_set chosen, dtype type, float divisor = 1) {
  const dtype wide = summed_in(type);
  do {  // neighbouring axes go in one step; a scalar has none, and is only converted
    const int first = chosen.bits == 0 ? 0 : std::countr_zero(chosen.bits);
    const int last = first + std::countr_one(chosen.bits >> first);
    chosen.bits = chosen.bits >> last << last;
    const bool done = chosen.bits == 0;
    x = is_floating(type) ? reduce(x, which, first, last, done ? type : wide, done ? divisor : 1)
                          : reduce<i64>(x, which, first, last, done ? type : wide);
  } while (chosen.bits != 0);
  return x;
}

/// Drops the reduced axes of `y`, unless `keep` is set.
inline variable with_axes(const variable& y, axis_set chosen, keep_flag keep) {
  return keep ? y : reshape_variable(y, without(y.value.extents, chosen));
}

/// x - centre, in a new array of floats.
inline array centred(const array& x, const array& centre) {
  array out = allocate(x.place(), dtype::f32, x.extents);
  map_into(out, formula::subtract, x, centre);
  return out;
}

/// logsumexp is log(sum) + shift. Both are floats, and keep the reduced axes.
struct exp_sums {
  array shift;  ///< the largest element, or 0 if that is infinite
  array sum;    ///< of exp(x - shift)
};

BERTH_LAZY inline exp_sums sum_exponentials(const array& x, axis_set chosen) {
  device& place = x.place();
  const i64 length = reduced_count(x.extents, chosen);
  // Trailing axes take one fused kernel, unless a block per row would leave the device idle.
  const int first = x.rank() - std::popcount(chosen.bits);
  if (chosen.bits == (1U << x.rank()) - (1U << first) && length <= 16384) {
    shape kept = x.extents;
    for (int axis = first; axis < x.rank(); ++axis) kept[axis] = 1;
    exp_sums out{allocate(place, dtype::f32, kept), allocate(place, dtype::f32, kept)};
    const array rows = as_dense(x);
    launch(place, exp_sums_kernel{.x = rows.read(),
                                  .shifts = out.shift.write().as<float>(),
                                  .sums = out.sum.write().as<float>(),
                                  .size = {kept.elements(), length, 2}});
    return out;
  }
  const array top = reduce_over(x, reducer::maximum, chosen, dtype::f32);
  const array shift =
      map(formula::select, map(formula::less, map(formula::absolute, top), infinity), top, 0.0F);
  const array terms = allocate(place, dtype::f32, x.extents);
  map_into(terms, formula::shifted_exp, x, shift, 1.0F);
  return {shift, reduce_over(terms, reducer::sum, chosen, dtype::f32)};
}

BERTH_OUT_OF_LINE variable reduce_variable(const char* name, const variable& x, reducer which,
                                           dtype type, const some_axes& along, keep_flag keep,
                                           bool average) {
  const shape& extents = x.value.extents;
  const axis_set chosen = along.in(name, extents);
  const i64 length = reduced_count(extents, chosen);
  require(which == reducer::sum || length > 0, name, ": the shape ", extents,
          " has nothing to choose from");
  const float divisor = average ? static_cast<float>(length) : 1;
  const array y = reduce_over(x.value, which, chosen, type, divisor);
  if (shard_watch* watch = shard_watch::current()) watch->record_reduction(y, x.value);

  const bool chooses = which != reducer::sum;
  const variable kept = record(
      name, y, {x.origin},
      [=, input = saved(chooses ? x.value : array{}), result = saved(chooses ? y : array{})](
          const array& gradient, gradient_sink& inputs) {
        const array wide = as_type(gradient, dtype::f32);
        if (!chooses)
          return inputs.add(
              0, expanded(as_type(map(formula::divide, wide, divisor), type), inputs.extents(0)));
        // Ties share the gradient evenly.
        const array winners = map(formula::equal, *input, *result);
        const array share =
            map(formula::divide, wide, reduce_over(winners, reducer::sum, chosen, dtype::f32));
        inputs.add(0, map(formula::multiply, winners, share));
      });
  return with_axes(kept, chosen, keep);
}

BERTH_OUT_OF_LINE variable logsumexp_variable(const variable& x, const some_axes& along,
                                              keep_flag keep) {
  const axis_set chosen = along.in("logsumexp", x.value.extents);
  const exp_sums found = sum_exponentials(x.value, chosen);
  const array y = allocate(x.value.place(), x.value.type, found.sum.extents);
  map_into(y, formula::add, map(formula::log, found.sum), found.shift);
  const variable kept =
      record("logsumexp", y, {x.origin},
             [found, input = saved(x.value)](const array& gradient, gradient_sink& inputs) {
               const array share = allocate_like(found.sum);
               map_into(share, formula::divide, gradient, found.sum);
               inputs.add(0, map(formula::shifted_exp, *input, found.shift, share));
             });
  return with_axes(kept, chosen, keep);
}

BERTH_OUT_OF_LINE variable variance_variable(const variable& x, const some_axes& along,
                                             keep_flag keep, int correction) {
  const axis_set chosen = along.in("variance", x.value.extents);
  const i64 length = reduced_count(x.value.extents, chosen);
  const auto freedom = static_cast<float>(larger<i64>(0, length - correction));
  // Two passes, since the mean of the squares would cancel where the mean is large.
  const array centre =
      reduce_over(x.value, reducer::sum, chosen, dtype::f32, static_cast<float>(length));
  const array squares = centred(x.value, centre);
  map_into(squares, formula::multiply, squares, squares);
  const variable kept = record(
      "variance", reduce_over(squares, reducer::sum, chosen, x.value.type, freedom), {x.origin},
      [centre, freedom, input = saved(x.value)](const array& gradient, gradient_sink& inputs) {
        array slope = centred(*input, centre);
        map_into(slope, formula::multiply, slope,
                 map(formula::divide, as_type(gradient, dtype::f32), freedom / 2));
        inputs.add(0, std::move(slope));
      });
  return with_axes(kept, chosen, keep);
}

BERTH_OUT_OF_LINE array first_largest(const array& x, int axis) {
  axis = axis_of("argmax", x.extents, axis);
  const i64 length = x.extents[axis];
  const array top =
      reduce_variable("argmax", x, reducer::maximum, x.type, axis, /*keep=*/true).value;
  const array largest = allocate(x.place(), dtype::boolean, x.extents);
  map_into(largest, formula::not_equal, x, x);
  const array equal = allocate_like(largest);
  map_into(equal, formula::equal, x, top);
  map_into(largest, formula::maximum, largest, equal);

  shape along{length};
  while (along.rank() < x.rank() - axis) along.push_back(1);
  const array positions = allocate(x.place(), dtype::i64, x.extents);
  map_into(positions, formula::select, largest,
           reshaped(counting_array(x.place(), dtype::i64, length), along), length);
  return reduce_variable("argmax", positions, reducer::minimum, dtype::i64, axis, /*keep=*/false)
      .value;
}

}  // namespace berth::detail
