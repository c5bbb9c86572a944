// The flags by which a job's messages refer to its settings.
#pragma once

#include <berth/train/training_options.hpp>

namespace examples {

inline berth::setting_names flag_names() {
  return {.model = "--model",
          .data = "--data",
          .full = "--full",
          .type = "--dtype",
          .devices = "--devices",
          .dropout = "--lora-dropout",
          .batch = "--batch",
          .seed = "--seed",
          .no_shuffle = "--no-shuffle",
          .steps = "--steps",
          .epochs = "--epochs",
          .learning_rate = "--lr",
          .warmup = "--warmup",
          .decay = "--schedule",
          .weight_decay = "--weight-decay",
          .decay_only_matrices = "--decay-only-matrices",
          .clip = "--clip",
          .out = "--out",
          .resume = "--resume",
          .log = "--log",
          .trace = "--trace"};
}

}  // namespace examples
