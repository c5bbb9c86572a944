// The library's compiled code, for a program that defines BERTH_PREBUILT in all its files. It
// includes this in one of them, before any other header of berth, or links berth::prebuilt.
#pragma once

#include <berth/nn/detail/impl/parameter.hpp>

#ifndef BERTH_PREBUILT
#ifdef BERTH_OUT_OF_LINE
#error "include berth/prebuilt.hpp before any other header of berth, or define BERTH_PREBUILT"
#endif
#define BERTH_PREBUILT
#endif

#include <berth/detail/backend/impl/array.hpp>
#include <berth/detail/backend/impl/copy.hpp>
#include <berth/detail/backend/impl/map.hpp>
#include <berth/io/detail/impl/adapter.hpp>
#include <berth/io/detail/impl/checkpoint.hpp>
#include <berth/io/detail/impl/dataset.hpp>
#include <berth/io/detail/impl/safetensors.hpp>
#include <berth/loss/detail/impl/cross_entropy.hpp>
#include <berth/loss/detail/impl/linear_cross_entropy.hpp>
#include <berth/loss/detail/impl/split.hpp>
#include <berth/models/detail/impl/config.hpp>
#include <berth/models/detail/impl/costs.hpp>
#include <berth/models/detail/impl/decoder_core.hpp>
#include <berth/models/detail/impl/generate.hpp>
#include <berth/models/detail/impl/layer_source.hpp>
#include <berth/models/detail/impl/llama_config.hpp>
#include <berth/models/detail/impl/llama_weights.hpp>
#include <berth/models/detail/impl/model_weights.hpp>
#include <berth/models/detail/impl/save.hpp>
#include <berth/models/detail/impl/token_batch.hpp>
#include <berth/models/detail/impl/tower_run.hpp>
#include <berth/nn/detail/impl/attention.hpp>
#include <berth/nn/detail/impl/cache.hpp>
#include <berth/nn/detail/impl/decoding.hpp>
#include <berth/nn/detail/impl/dropout.hpp>
#include <berth/nn/detail/impl/embedding.hpp>
#include <berth/nn/detail/impl/experts.hpp>
#include <berth/nn/detail/impl/layer_norm.hpp>
#include <berth/nn/detail/impl/linear.hpp>
#include <berth/nn/detail/impl/model_file.hpp>
#include <berth/nn/detail/impl/norm.hpp>
#include <berth/nn/detail/impl/parameters.hpp>
#include <berth/nn/detail/impl/recompute.hpp>
#include <berth/nn/detail/impl/rope.hpp>
#include <berth/nn/detail/impl/routing.hpp>
#include <berth/nn/detail/impl/sample.hpp>
#include <berth/nn/detail/impl/sublayer.hpp>
#include <berth/ops/detail/impl/cumsum.hpp>
#include <berth/ops/detail/impl/custom.hpp>
#include <berth/ops/detail/impl/elementwise.hpp>
#include <berth/ops/detail/impl/functions.hpp>
#include <berth/ops/detail/impl/index.hpp>
#include <berth/ops/detail/impl/layout.hpp>
#include <berth/ops/detail/impl/matmul.hpp>
#include <berth/ops/detail/impl/reduce.hpp>
#include <berth/ops/detail/impl/sort.hpp>
#include <berth/ops/detail/impl/transfer.hpp>
#include <berth/optim/detail/impl/adamw.hpp>
#include <berth/optim/detail/impl/clip.hpp>
#include <berth/optim/detail/impl/optimizer.hpp>
#include <berth/optim/detail/impl/sgd.hpp>
#include <berth/optim/detail/impl/training_state.hpp>
#include <berth/parallel/detail/impl/communicator.hpp>
#include <berth/parallel/detail/impl/gradient_reducer.hpp>
#include <berth/parallel/detail/impl/pipeline.hpp>
#include <berth/parallel/detail/impl/plan.hpp>
#include <berth/parallel/detail/impl/split_loss.hpp>
#include <berth/parallel/detail/impl/spread_types.hpp>
#include <berth/parallel/detail/impl/trace.hpp>
#include <berth/parallel/detail/impl/transport.hpp>
#include <berth/quant/detail/impl/loss.hpp>
#include <berth/quant/detail/impl/matrix.hpp>
#include <berth/quant/detail/impl/quantized.hpp>
#include <berth/tensor/detail/impl/autograd.hpp>
#include <berth/tensor/detail/impl/binding.hpp>
#include <berth/tensor/detail/impl/create.hpp>
#include <berth/tensor/detail/impl/host.hpp>
#include <berth/tensor/detail/impl/tensor.hpp>
#include <berth/tensor/detail/impl/variable.hpp>
#include <berth/train/detail/impl/agreement.hpp>
#include <berth/train/detail/impl/batches.hpp>
#include <berth/train/detail/impl/grpo.hpp>
#include <berth/train/detail/impl/save_folder.hpp>
#include <berth/train/detail/impl/stepper.hpp>
#include <berth/train/detail/impl/training_job.hpp>
