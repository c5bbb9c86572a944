// The functions behind ops/, with element types and devices erased. Each is defined in the impl/
// file of the public header that is named above it.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/detail/backend/reducer.hpp>
#include <berth/ops/detail/axes.hpp>
#include <berth/tensor/tensor.hpp>

#include <optional>
#include <vector>

namespace berth {

enum class sort_order : std::uint8_t;
template <class T, class D>
struct ranking;

namespace detail {

// functions.hpp

variable sine_variable(const variable& x, bool cosine);

// layout.hpp

variable reshape_variable(const variable& x, shape extents);

variable slice_variable(const variable& x, int axis, i64 first, i64 last);

variable transpose_variable(const variable& x, int first, int second);

variable expand_variable(const variable& x, const shape& extents);

variable concatenate_variables(const std::vector<variable>& parts, int axis);

variable copy_variable(const variable& x);

std::vector<variable> split_variable(const variable& x, int axis, const std::vector<i64>& sizes);

/// The sizes of `parts` equal parts of `axis`.
std::vector<i64> equal_parts(const shape& extents, int axis, i64 parts);

variable permute_variable(const variable& x, const std::vector<int>& order);

variable squeeze_variable(const variable& x, const some_axes& which);

variable unsqueeze_variable(const char* name, const variable& x, int axis);

variable stack_variables(std::vector<variable> parts, int axis);

variable pad_variable(const variable& x, int axis, i64 before, i64 after, const operand& value);

template <class T, class D>
std::vector<variable> variables_of(const std::vector<tensor<T, D>>& parts) {
  std::vector<variable> erased;
  erased.reserve(parts.size());
  for (const auto& part : parts) erased.push_back(access::of(part));
  return erased;
}

// matmul.hpp

variable matmul_variables(const char* name, const variable& a, const variable& b, bool flipped);

// reduce.hpp

template <class T>
using sum_type = std::conditional_t<Floating<T>, T, i64>;

template <class T>
using mean_type = std::conditional_t<Floating<T>, T, float>;

variable reduce_variable(const char* name, const variable& x, reducer which, dtype type,
                         const some_axes& along, keep_flag keep, bool average = false);

variable logsumexp_variable(const variable& x, const some_axes& along, keep_flag keep);

variable variance_variable(const variable& x, const some_axes& along, keep_flag keep,
                           int correction);

array first_largest(const array& x, int axis);

template <class Result, class T, class D>
tensor<Result, D> reduced(const char* name, const tensor<T, D>& x, reducer which,
                          const some_axes& along, keep_flag keep, bool average = false) {
  return access::make<Result, D>(
      reduce_variable(name, access::of(x), which, dtype_of<Result>, along, keep, average));
}

// cumsum.hpp

variable cumsum_variable(const variable& x, int axis, dtype type);

// index.hpp

variable gather_variable(const variable& x, int axis, const array& index);

variable index_select_variable(const variable& x, int axis, const array& index);

variable index_add_variable(const variable& x, int axis, const array& index,
                            const variable& source);

array one_hot_array(const array& index, i64 classes, dtype type);

/// `x` at the dense `index`, which is not checked: a list for all lines, or one index an element.
variable taken(const char* name, const variable& x, int axis, const array& index);

// sort.hpp

/// The positions along `axis` of the first `count` elements in that order, or of all.
array sorted_positions(const char* name, const array& x, int axis, std::optional<i64> count,
                       sort_order order);

template <class T, class D>
ranking<T, D> ranked(const char* name, const tensor<T, D>& x, int axis, std::optional<i64> count,
                     sort_order order) {
  axis = axis_of(name, x.shape(), axis);
  const array positions = sorted_positions(name, access::of(x).value, axis, count, order);
  return {access::make<T, D>(taken(name, access::of(x), axis, positions)),
          access::make<i64, D>(positions)};
}

}  // namespace detail
}  // namespace berth
