// GEMM on CPU devices by oneDNN. One file of a program includes this; `berth::onednn` has that
// file.
#pragma once

#include <berth/tensor/detail/onednn.hpp>
