// Everything that needs no more than a host compiler, Boost.Hana, CBLAS and nlohmann/json.
#pragma once

#include <berth/io/checkpoint.hpp>
#include <berth/io/safetensors.hpp>
#include <berth/loss/cross_entropy.hpp>
#include <berth/loss/linear_cross_entropy.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/compare.hpp>
#include <berth/ops/custom.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/layout.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>
