// A unit of the prebuilt library: generation's kernels.
#pragma once

#include <berth/nn/detail/cache.inl>
#include <berth/nn/detail/decoding.inl>
#include <berth/nn/detail/sample.inl>
