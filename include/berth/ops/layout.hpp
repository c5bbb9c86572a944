// Other arrangements of a tensor's elements. Where strides can express one, it shares them.
#pragma once

#include <berth/backend/reduce.hpp>
#include <berth/tensor/tensor.hpp>

#include <vector>

namespace berth {
namespace detail {

[[gnu::noinline]] inline variable reshape_variable(const variable& x, shape extents) {
  const shape asked = extents;
  const auto* free = std::find(asked.begin(), asked.end(), -1);
  require(std::count_if(asked.begin(), asked.end(), [](i64 extent) { return extent < 0; }) ==
              (free != asked.end() ? 1 : 0),
          "reshape: the shape ", asked, " may have one -1, and no other negative extent");
  if (free != asked.end()) {
    const auto axis = static_cast<int>(free - asked.begin());
    extents[axis] = 1;
    extents[axis] = x.value.elements() / larger<i64>(extents.elements(), 1);
  }
  require(extents.elements() == x.value.elements(), "reshape: a tensor of shape ", x.value.extents,
          " cannot take the shape ", asked);
  return record("reshape", reshaped(x.value, extents), {x.origin},
                [](array gradient, gradient_sink& inputs) {
                  gradient = reshaped(gradient, inputs.extents(0));
                  inputs.add(0, std::move(gradient));
                });
}

inline variable slice_variable(const variable& x, int axis, i64 first, i64 last) {
  axis = axis_of("slice", x.value.extents, axis);
  const i64 length = x.value.extents[axis];
  const i64 start = first < 0 ? first + length : first;
  const i64 end = last < 0 ? last + length : last;
  require(start >= 0 && start <= end && end <= length, "slice: ", first, " to ", last,
          " is not within axis ", axis, " of the shape ", x.value.extents);
  const i64 count = end - start;
  return record("slice", sliced(x.value, axis, start, count), {x.origin},
                [=](const array& gradient, gradient_sink& inputs) {
                  const gradient_buffer whole = inputs.buffer(0);
                  if (!whole.accumulate) map_into(whole.data, formula::copy, 0.0F);
                  const array part = sliced(whole.data, axis, start, count);
                  map_into(part, formula::add, part, gradient);
                });
}

inline variable transpose_variable(const variable& x, int first, int second) {
  first = axis_of("transpose", x.value.extents, first);
  second = axis_of("transpose", x.value.extents, second);
  return record("transpose", transposed(x.value, first, second), {x.origin},
                [=](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, transposed(gradient, first, second));
                });
}

inline variable expand_variable(const variable& x, const shape& extents) {
  if (extents == x.value.extents) return x;
  extents.elements();
  require(broadcast("expand", x.value.extents, extents) == extents, "expand: the shape ",
          x.value.extents, " does not broadcast to ", extents);
  return record("expand", expanded(x.value, extents), {x.origin},
                [](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, sum_to(gradient, inputs.extents(0)));
                });
}

inline variable concatenate_variables(const std::vector<variable>& parts, int axis) {
  require(!parts.empty(), "concatenate: there are no tensors");
  const array& model = parts[0].value;
  axis = axis_of("concatenate", model.extents, axis);
  shape extents = model.extents;
  std::vector<i64> starts{0};
  std::vector<std::shared_ptr<node>> origins;
  for (const variable& part : parts) {
    if (part.value.rank() == model.rank()) extents[axis] = part.value.extents[axis];
    require(part.value.extents == extents, "concatenate: the shapes ", model.extents, " and ",
            part.value.extents, " differ beside axis ", axis);
    starts.push_back(starts.back() + extents[axis]);
    origins.push_back(part.origin);
  }
  extents[axis] = starts.back();
  const auto piece = [axis, starts](const array& whole, std::size_t i) {
    return sliced(whole, axis, starts[i], starts[i + 1] - starts[i]);
  };
  const array out = allocate(model.place(), model.type, extents);
  for (std::size_t i = 0; i < parts.size(); ++i) assign(piece(out, i), parts[i].value);
  return record("concatenate", out, origins,
                [piece, count = parts.size()](const array& gradient, gradient_sink& inputs) {
                  for (std::size_t i = 0; i < count; ++i) inputs.add(i, piece(gradient, i));
                });
}

inline variable copy_variable(const variable& x) {
  return record("clone", copied(x.value, x.value.type), {x.origin},
                [](array gradient, gradient_sink& inputs) { inputs.add(0, std::move(gradient)); });
}

}  // namespace detail

/// One extent may be -1, and is then worked out.
template <Element T, Device D>
tensor<T, D> reshape(const tensor<T, D>& x, const shape& extents) {
  return detail::access::make<T, D>(detail::reshape_variable(detail::access::of(x), extents));
}

/// The entries of `axis` from `first` up to, but without, `last`. Negative values count from the
/// end.
template <Element T, Device D>
tensor<T, D> slice(const tensor<T, D>& x, int axis, std::int64_t first, std::int64_t last) {
  return detail::access::make<T, D>(
      detail::slice_variable(detail::access::of(x), axis, first, last));
}

/// Swaps two axes, by default the last two.
template <Element T, Device D>
tensor<T, D> transpose(const tensor<T, D>& x, int first = -2, int second = -1) {
  return detail::access::make<T, D>(
      detail::transpose_variable(detail::access::of(x), first, second));
}

/// Broadcasts `x` to `extents`, without a copy.
template <Element T, Device D>
tensor<T, D> expand(const tensor<T, D>& x, const shape& extents) {
  return detail::access::make<T, D>(detail::expand_variable(detail::access::of(x), extents));
}

/// A contiguous copy that shares nothing with `x`.
template <Element T, Device D>
tensor<T, D> clone(const tensor<T, D>& x) {
  return detail::access::make<T, D>(detail::copy_variable(detail::access::of(x)));
}

/// `x` itself if it is in row-major order without gaps, otherwise a copy that is.
template <Element T, Device D>
tensor<T, D> contiguous(const tensor<T, D>& x) {
  return x.is_contiguous() ? x : clone(x);
}

/// Joins tensors whose shapes differ only along `axis`.
template <Element T, Device D>
tensor<T, D> concatenate(const std::vector<tensor<T, D>>& parts, int axis = 0) {
  std::vector<detail::variable> erased;
  erased.reserve(parts.size());
  for (const auto& part : parts) erased.push_back(detail::access::of(part));
  return detail::access::make<T, D>(detail::concatenate_variables(erased, axis));
}

template <Element T, Device D>
tensor<T, D> concatenate(const tensor<T, D>& a, const tensor<T, D>& b, int axis = 0) {
  return concatenate(std::vector{a, b}, axis);
}

template <class... A, class Fix = detail::advice<A...>>
void concatenate(const A&...) = delete;

}  // namespace berth
