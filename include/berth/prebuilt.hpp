// The library's compiled code, for a program that defines BERTH_PREBUILT in all its files. It
// includes this in one of them, before any other header of berth, or links berth::prebuilt.
#pragma once

#ifndef BERTH_PREBUILT
#ifdef BERTH_OUT_OF_LINE
#error "include berth/prebuilt.hpp before any other header of berth, or define BERTH_PREBUILT"
#endif
#define BERTH_PREBUILT
#endif

#include <berth/backend/impl/array.hpp>
#include <berth/backend/impl/copy.hpp>
#include <berth/backend/impl/map.hpp>
#include <berth/io/impl/adapter.hpp>
#include <berth/io/impl/checkpoint.hpp>
#include <berth/io/impl/dataset.hpp>
#include <berth/io/impl/safetensors.hpp>
#include <berth/loss/impl/cross_entropy.hpp>
#include <berth/loss/impl/linear_cross_entropy.hpp>
#include <berth/models/impl/llama_config.hpp>
#include <berth/models/impl/llama_loader.hpp>
#include <berth/models/impl/llama_plan.hpp>
#include <berth/models/impl/llama_save.hpp>
#include <berth/models/impl/llama_weights.hpp>
#include <berth/models/impl/token_batch.hpp>
#include <berth/nn/detail/impl/sublayer.hpp>
#include <berth/nn/impl/attention.hpp>
#include <berth/nn/impl/dropout.hpp>
#include <berth/nn/impl/embedding.hpp>
#include <berth/nn/impl/layer_norm.hpp>
#include <berth/nn/impl/linear.hpp>
#include <berth/nn/impl/model_file.hpp>
#include <berth/nn/impl/norm.hpp>
#include <berth/nn/impl/parameters.hpp>
#include <berth/nn/impl/recompute.hpp>
#include <berth/nn/impl/rope.hpp>
#include <berth/ops/impl/cumsum.hpp>
#include <berth/ops/impl/custom.hpp>
#include <berth/ops/impl/elementwise.hpp>
#include <berth/ops/impl/functions.hpp>
#include <berth/ops/impl/index.hpp>
#include <berth/ops/impl/layout.hpp>
#include <berth/ops/impl/matmul.hpp>
#include <berth/ops/impl/reduce.hpp>
#include <berth/ops/impl/sort.hpp>
#include <berth/ops/impl/transfer.hpp>
#include <berth/optim/detail/impl/optimizer.hpp>
#include <berth/optim/impl/adamw.hpp>
#include <berth/optim/impl/clip.hpp>
#include <berth/optim/impl/sgd.hpp>
#include <berth/optim/impl/training_state.hpp>
#include <berth/parallel/impl/communicator.hpp>
#include <berth/parallel/impl/gradient_reducer.hpp>
#include <berth/parallel/impl/pipeline.hpp>
#include <berth/parallel/impl/plan.hpp>
#include <berth/parallel/impl/trace.hpp>
#include <berth/parallel/impl/transport.hpp>
#include <berth/quant/impl/data.hpp>
#include <berth/quant/impl/loss.hpp>
#include <berth/quant/impl/quantized.hpp>
#include <berth/tensor/impl/autograd.hpp>
#include <berth/tensor/impl/binding.hpp>
#include <berth/tensor/impl/create.hpp>
#include <berth/tensor/impl/host.hpp>
#include <berth/tensor/impl/tensor.hpp>
#include <berth/tensor/impl/variable.hpp>
