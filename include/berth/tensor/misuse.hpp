// How a wrong device or element type fails to compile.
//
// Every function on several tensors has a deleted twin that the compiler chooses if no true
// overload fits:
//
//   template <class... A, class Fix = detail::advice<A...>>
//   void matmul(const A&...) = delete;
//
// So `requires` sees the misuse, and the compiler prints `Fix`, whose name is the advice.
#pragma once

#include <berth/base/device.hpp>
#include <berth/base/element.hpp>

namespace berth {

template <class T, class D>
class tensor;

/// Never defined: it is there to be read in an error message.
template <class One, class Other>
struct devices_differ_so_call_transfer;

}  // namespace berth
