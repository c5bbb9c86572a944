// The functions behind tensor/, with element types and devices erased. Each is defined in the impl/
// file of the public header that is named above it.
#pragma once

#include <berth/tensor/detail/variable.hpp>

#include <ios>
#include <string>
#include <vector>

namespace berth::detail {

// tensor.hpp

array gradient_of(const variable& x);

/// The same, but the leaf keeps the zeros, which become its gradient if they are written.
array writable_gradient(const variable& x);

void forget_gradient(const variable& x);

/// `result`, with a node if any input is tracked.
variable record(const char* name, array result, std::vector<std::shared_ptr<node>> inputs,
                backward_function backward);

variable make_leaf(const array& value);

// autograd.hpp

array start_backward(const variable& root, array gradient, const variable& stop = {});

// create.hpp

/// What a caller writes for a value of type `T`: plain floats stand for bf16 and f16.
template <class T>
using literal = std::conditional_t<Floating<T>, float, T>;

array random_array(device& place, dtype type, const shape& extents, u64 seed, bool normal,
                   float base, float scale);

array counting_array(device& place, dtype type, i64 count);

array borrow(const char* operation, device& place, dtype type, void* data, const shape& extents,
             const shape& strides);

// host.hpp

void download_scalar(void* to, const array& x);

/// Floats have the precision and the notation of `format`.
std::string printed(const array& x, const std::ios_base& format);

/// Only the elements, of the array that `parts` make up along `cut`.
std::string printed_elements(const std::vector<array>& parts, int cut, const std::ios_base& format);

}  // namespace berth::detail
