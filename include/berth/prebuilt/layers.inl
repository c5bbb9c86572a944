// A unit of the prebuilt library: losses and layers.
#pragma once

#include <berth/loss/detail/cross_entropy.inl>
#include <berth/loss/detail/linear_cross_entropy.inl>
#include <berth/loss/detail/split.inl>
#include <berth/nn/detail/attention.inl>
#include <berth/nn/detail/conv.inl>
#include <berth/nn/detail/convolution.inl>
#include <berth/nn/detail/delta_rule.inl>
#include <berth/nn/detail/dropout.inl>
#include <berth/nn/detail/embedding.inl>
#include <berth/nn/detail/experts.inl>
#include <berth/nn/detail/layer_norm.inl>
#include <berth/nn/detail/linear.inl>
#include <berth/nn/detail/norm.inl>
#include <berth/nn/detail/parameter.inl>
#include <berth/nn/detail/parameters.inl>
#include <berth/nn/detail/recompute.inl>
#include <berth/nn/detail/rope.inl>
#include <berth/nn/detail/routing.inl>
#include <berth/nn/detail/sublayer.inl>
