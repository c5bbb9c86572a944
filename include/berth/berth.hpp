// The library, for a host compiler with Boost.Hana, CBLAS and nlohmann/json. The planner, CUDA,
// MPI, train/ and interop/ have headers of their own.
#pragma once

// First, because a compiler prints the chain of includes with every mixing of devices.
// clang-format off
#include <berth/tensor/tensor.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/parallel/detail/spread_misuse.hpp>
// clang-format on

#include <berth/base/version.hpp>
#include <berth/io/checkpoint.hpp>
#include <berth/io/safetensors.hpp>
#include <berth/loss/cross_entropy.hpp>
#include <berth/loss/linear_cross_entropy.hpp>
#include <berth/loss/linear_divergence.hpp>
#include <berth/loss/mse_loss.hpp>
#include <berth/nn/attention.hpp>
#include <berth/nn/cache.hpp>
#include <berth/nn/conv.hpp>
#include <berth/nn/convolution.hpp>
#include <berth/nn/decoding.hpp>
#include <berth/nn/delta_rule.hpp>
#include <berth/nn/dropout.hpp>
#include <berth/nn/embedding.hpp>
#include <berth/nn/experts.hpp>
#include <berth/nn/gated_attention.hpp>
#include <berth/nn/layer_norm.hpp>
#include <berth/nn/linear.hpp>
#include <berth/nn/model_copy.hpp>
#include <berth/nn/model_file.hpp>
#include <berth/nn/norm.hpp>
#include <berth/nn/parameters.hpp>
#include <berth/nn/per_layer_embedding.hpp>
#include <berth/nn/recompute.hpp>
#include <berth/nn/rope.hpp>
#include <berth/nn/sample.hpp>
#include <berth/nn/shared_expert.hpp>
#include <berth/nn/sink_attention.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/compare.hpp>
#include <berth/ops/cumsum.hpp>
#include <berth/ops/custom.hpp>
#include <berth/ops/detect_nan.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/index.hpp>
#include <berth/ops/layout.hpp>
#include <berth/ops/patterns.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/ops/sort.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/clip.hpp>
#include <berth/optim/loss_scaler.hpp>
#include <berth/optim/schedule.hpp>
#include <berth/optim/sgd.hpp>
#include <berth/optim/training_state.hpp>
#include <berth/parallel/collectives.hpp>
#include <berth/parallel/communicator.hpp>
#include <berth/parallel/experts.hpp>
#include <berth/parallel/gradient_reducer.hpp>
#include <berth/parallel/layers.hpp>
#include <berth/parallel/load_sharded.hpp>
#include <berth/parallel/pipeline.hpp>
#include <berth/parallel/split_divergence.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/enqueue.hpp>
#include <berth/tensor/host.hpp>

// Last, for the same reason.
#include <berth/models/decoder.hpp>
#include <berth/models/families/llama.hpp>
#include <berth/models/save.hpp>
